//! Where an op came from, for messages and tensor names.

use crate::error::printable;
use std::fmt;
use std::sync::Arc;

/// A node of the source model, and the chain of calls that led to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin(Option<Arc<Link>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Link {
    name: Arc<str>,
    op: Arc<str>,
    caller: Origin,
}

impl Origin {
    /// A node inside the function that `self` calls.
    pub fn child(&self, name: Arc<str>, op: Arc<str>) -> Origin {
        Origin(Some(Arc::new(Link {
            name,
            op,
            caller: self.clone(),
        })))
    }

    /// The node's name, after the layers that hold it. The wrappers that TensorFlow puts around calls are left out.
    pub fn path(&self) -> String {
        let links = std::iter::successors(self.0.as_deref(), |link| link.caller.0.as_deref());
        let mut parts: Vec<&str> = Vec::new();
        for (depth, link) in links.enumerate() {
            let wrapper = |part: &&str| {
                depth > 0
                    && part
                        .trim_start_matches("Stateful")
                        .starts_with("PartitionedCall")
            };
            parts.extend(link.name.rsplit('/').filter(|part| !wrapper(part)));
        }
        parts.reverse();
        parts.join("/")
    }

    /// The node and the layer around it.
    pub fn short_path(&self) -> String {
        let path = self.path();
        let second_last_slash = path.rmatch_indices('/').nth(1);
        path[second_last_slash.map_or(0, |(slash, _)| slash + 1)..].into()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Some(link) => write!(
                f,
                "node '{}' ({})",
                printable(&self.path()),
                printable(&link.op)
            ),
            None => f.write_str("an unnamed op"),
        }
    }
}
