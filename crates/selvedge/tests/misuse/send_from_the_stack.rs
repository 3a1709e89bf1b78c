// error[E0597]
fn main() -> selvedge::Result<()> {
    let endpoint = selvedge::Endpoint::open()?;
    let bytes = [0_u8; 8];
    std::mem::forget(endpoint.send(endpoint.peer(endpoint.address())?, 0, &bytes[..]));
    Ok(())
}
