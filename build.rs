//! Compiles in every template and every file of the catalog, so that a new one needs no registration.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    embed_directory("templates", "templates.rs")?;
    embed_directory("config/causes", "causes.rs")
}

/// Writes an expression that holds the name and text of each file in `directory`.
fn embed_directory(directory: &str, output: &str) -> io::Result<()> {
    println!("cargo::rerun-if-changed={directory}");
    let mut entries = Vec::new();
    for file in fs::read_dir(directory)? {
        let name = file?.file_name();
        if !name.as_encoded_bytes().starts_with(b".") {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/{directory}/", {name:?})"#);
            entries.push(format!("({name:?}, include_str!({path}))"));
        }
    }
    entries.sort();
    let out_dir = env::var("OUT_DIR").map_err(io::Error::other)?;
    fs::write(Path::new(&out_dir).join(output), format!("&[{}]", entries.join(",\n")))
}
