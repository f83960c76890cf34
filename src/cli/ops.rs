//! `tf2lite ops`

use super::terminal::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a Markdown table by family, instead of one op a line
    #[arg(long)]
    markdown: bool,
}

pub fn run(arguments: &Arguments) {
    let families = crate::supported_ops();
    if arguments.markdown {
        say("| Family | Ops |\n| --- | --- |\n");
        for family in families {
            say(&format!(
                "| {} | {} |\n",
                family.title,
                family.ops.join(", ")
            ));
        }
    } else {
        let mut ops: Vec<_> = families.into_iter().flat_map(|family| family.ops).collect();
        ops.sort_unstable();
        say(&(ops.join("\n") + "\n"));
    }
}
