//! `tf2lite ops`

use super::terminal::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a Markdown table by family, instead of one op a line
    #[arg(long)]
    markdown: bool,
    /// List the layers and ops of Keras instead
    #[arg(long)]
    keras: bool,
    /// List the ops of StableHLO instead, which JAX exports
    #[arg(long, conflicts_with = "keras")]
    stablehlo: bool,
}

pub fn run(arguments: &Arguments) {
    let families: Vec<(&str, Vec<String>)> = if arguments.keras {
        crate::supported_layers()
            .into_iter()
            .map(|family| (family.title, family.layers))
            .collect()
    } else {
        let names = |ops: Vec<&str>| ops.into_iter().map(String::from).collect();
        let families = if arguments.stablehlo {
            crate::supported_stablehlo_ops()
        } else {
            crate::supported_ops()
        };
        families
            .into_iter()
            .map(|family| (family.title, names(family.ops)))
            .collect()
    };
    if arguments.markdown {
        say("| Family | Ops |\n| --- | --- |\n");
        for (title, names) in families {
            say(&format!(
                "| {title} | {} |\n",
                names.join(", ").replace("__", "\\_\\_")
            ));
        }
    } else {
        let mut names: Vec<_> = families.into_iter().flat_map(|(_, names)| names).collect();
        names.sort_unstable();
        say(&(names.join("\n") + "\n"));
    }
}
