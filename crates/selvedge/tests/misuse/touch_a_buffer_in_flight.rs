// error[E0382]
fn main() -> selvedge::Result<()> {
    let endpoint = selvedge::Endpoint::open()?;
    let mut buffer = vec![0_u8; 8];
    let receive = endpoint.receive(selvedge::Filter::ANY, buffer);
    buffer.clear();
    receive.wait().map(drop)
}
