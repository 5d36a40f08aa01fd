# What the checks share. Each runs in a shell of its own, from the top of the checkout.

checkout=$PWD
cache=${MEMCTX_CACHE:-$HOME/.cache/memctx}
host=$(rustc --print host-tuple)
export PATH=$cache/tools/bin:$PATH
export CARGO_INCREMENTAL=0
# Line numbers in backtraces would add minutes to the builds.
export CARGO_PROFILE_DEV_DEBUG=${CARGO_PROFILE_DEV_DEBUG:-false}
# The compiler's allocator is jemalloc, and huge pages save it many page faults.
export MALLOC_CONF=thp:always,metadata_thp:always

# A flag for a check that runs only the quicker tests. Optimising their code would take longer than
# it saves. The library itself is still optimised.
unoptimised_tests=--config=profile.dev.package.memctx-tests.opt-level=0

# Builds in the named folder of the cache.
build_in() {
    export CARGO_TARGET_DIR=$cache/$1
    mkdir -p "$CARGO_TARGET_DIR"
    # Cargo goes by file times, so it could take another checkout's build for this one's.
    local stamp=$CARGO_TARGET_DIR/checkout
    if [[ ! -f $stamp || $(<"$stamp") != "$checkout" ]]; then
        find "$CARGO_TARGET_DIR" -path '*/.fingerprint/memctx-*' -prune -exec rm -r {} +
        echo "$checkout" >"$stamp"
    fi
}

# Lets the stable compiler take unstable flags and features.
allow_unstable() {
    export RUSTC_BOOTSTRAP=1
}

# Makes the standard library's source available to -Zbuild-std.
need_rust_src() {
    local library=lib/rustlib/src/rust/library version
    [[ -d $(rustc --print sysroot)/$library ]] && return
    version=$(rustc -V | cut -d' ' -f2)
    local prefix=$cache/rust-src-$version
    [[ -d $prefix/$library ]] ||
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge --no-deps "rust-src=$version"
    export __CARGO_TESTS_ONLY_SRC_ROOT=$prefix/$library
}

# Enters the named crate of `integrations`. They share one folder of the cache, and so the
# dependencies that they have in common.
enter_integration() {
    build_in datafusion
    cd "integrations/$1"
    # Clippy compiles our own packages here, since `cargo clippy` would go through all of DataFusion
    # a second time.
    export RUSTC_WORKSPACE_WRAPPER=clippy-driver RUSTFLAGS='-D warnings' RUSTDOCFLAGS='-D warnings'
    # Other checks keep the cores busy, and a crate is less work in one piece than in many.
    export CARGO_PROFILE_DEV_CODEGEN_UNITS=1
}

# Formats, lints and builds the integration that was entered.
build_integration() {
    cargo fmt --check -p "memctx-${PWD##*/}"
    cargo build --locked --all-targets
}

# Tests and documents the integration that was entered.
test_integration() {
    cargo test --locked
    RUSTDOC=$checkout/.ci/document cargo test --locked --doc
}
