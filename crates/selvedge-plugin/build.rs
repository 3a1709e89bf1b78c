fn main() {
    // The host unloads its plug-ins at exit, and our service thread and fork handlers outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
