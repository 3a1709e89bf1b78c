// error[E0308]
fn main() -> selvedge::Result<()> {
    let endpoint = selvedge::Endpoint::open()?;
    let exposed = endpoint.expose(vec![0_u8; 8], selvedge::Access::Write)?;
    let _: &[u8] = &exposed;
    Ok(())
}
