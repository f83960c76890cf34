//! Finds a node by its name.

use super::Node;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// It holds positions in a list of nodes and no names, so that it stays in the processor's cache for a large graph.
pub struct NodeIndex(HashTable<u32>);

impl NodeIndex {
    pub fn with_capacity(count: usize) -> NodeIndex {
        NodeIndex(HashTable::with_capacity(count))
    }

    pub fn add(&mut self, nodes: &[Node], position: usize) {
        let hash_at = |&position: &u32| hash(&nodes[position as usize].name);
        let position = position as u32;
        self.0.insert_unique(hash_at(&position), position, hash_at);
    }

    pub fn find(&self, nodes: &[Node], name: &str) -> Option<usize> {
        let has_name = |&position: &u32| *nodes[position as usize].name == *name;
        let position = self.0.find(hash(name), has_name)?;
        Some(*position as usize)
    }
}

fn hash(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}
