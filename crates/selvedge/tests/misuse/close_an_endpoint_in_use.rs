// error[E0505]
fn main() -> selvedge::Result<()> {
    let endpoint = selvedge::Endpoint::open()?;
    let receive = endpoint.receive(selvedge::Filter::ANY, vec![0_u8; 8]);
    drop(endpoint);
    receive.wait().map(drop)
}
