fn lend<B: selvedge::Memory>(mut memory: B) {
    let _dangling = memory.lend();
}

fn main() {
    lend(vec![0; 8]);
}
