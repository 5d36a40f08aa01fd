//! Tells the crate about the compiler, where stable `cfg` cannot.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(memctx_asan, memctx_mmap, memctx_allocator_gate)");

    let var = |name| env::var(name).unwrap_or_default();
    let sanitizers = var("CARGO_CFG_SANITIZE");
    if sanitizers.split(',').any(|name| name == "address") {
        println!("cargo::rustc-cfg=memctx_asan");
    }

    // Sanitizers, Miri and loom follow the global allocator but not our own mappings.
    let instrumented = !sanitizers.is_empty()
        || env::var_os("CARGO_CFG_MIRI").is_some()
        || env::var_os("CARGO_CFG_MEMCTX_LOOM").is_some();
    if var("CARGO_CFG_TARGET_OS") == "linux" && !instrumented {
        println!("cargo::rustc-cfg=memctx_mmap");
    }

    if env::var_os("CARGO_FEATURE_CORE_ALLOCATOR").is_some()
        && rustc_minor().is_some_and(|minor| minor < 100)
    {
        println!("cargo::rustc-cfg=memctx_allocator_gate");
    }
}

/// The 95 of `rustc 1.95.0`.
fn rustc_minor() -> Option<u32> {
    let output = Command::new(env::var_os("RUSTC")?).arg("-V").output().ok()?;
    let version = String::from_utf8(output.stdout).ok()?;
    version.split('.').nth(1)?.parse().ok()
}
