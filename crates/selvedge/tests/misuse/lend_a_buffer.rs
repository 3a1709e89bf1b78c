// error[E0133]
fn lend<B: selvedge::Memory>(mut memory: B) {
    let _dangling = B::lend(&raw mut memory);
}

fn main() {
    lend(vec![0; 8]);
}
