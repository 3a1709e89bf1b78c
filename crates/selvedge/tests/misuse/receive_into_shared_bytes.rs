// error[E0277]
fn main() -> selvedge::Result<()> {
    let endpoint = selvedge::Endpoint::open()?;
    let shared: std::sync::Arc<[u8]> = vec![0; 8].into();
    let _ = endpoint.receive(selvedge::Filter::ANY, shared.clone());
    Ok(())
}
