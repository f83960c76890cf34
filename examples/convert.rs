//! Converts a model and describes the result: `cargo run --example convert -- models/digits digits.tflite`

use tf2lite::{ErrorKind, Options, Source};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, source, out] = &arguments[..] else {
        return Err("usage: convert MODEL OUT".into());
    };

    let source = Source::open(source)?;
    let mut options = Options::default();
    let model = match source.convert(&options) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            eprintln!("{error}\ntrying again with Flex ops");
            options.allow_flex = true;
            source.convert(&options)?
        }
        result => result?,
    };

    model.save(out)?;
    for (op, count) in &model.report().ops {
        println!("{count:5} {op}");
    }
    Ok(())
}
