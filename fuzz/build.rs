//! Has the pool's source, which the `pool` target compiles as its own, include its model.

fn main() {
    println!("cargo::rustc-cfg=memctx_pool_model");
}
