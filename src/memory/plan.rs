//! Gives each tensor of the main graph an address, for Micro's offline plan.
//!
//! Clusters are placed one after the other, each as low as it fits. Some order of them gives the best plan there is, so
//! the search is over orders: a few that suit stripes, and then changes to the best, which move a cluster that ends at the
//! top to an earlier turn. Buffers that Micro places itself, such as scratch space, take part so that they find a gap.

use super::block::Block;
use super::estimate::Inventory;
use super::sharing::{self, Member};
use crate::ir::{Module, Value};
use anyhow::Result;
use std::cmp::Reverse;

/// The placements of a buffer that are spent on changes to the best order.
const EFFORT: usize = 40_000;
const MOST_CHANGES: usize = 200;

pub fn assign_addresses(module: &mut Module) -> Result<()> {
    let inventory = Inventory::of(module)?;
    let (own, others): (Vec<_>, Vec<_>) = inventory
        .buffers
        .iter()
        .partition(|(tensor, _)| matches!(tensor, Some((0, _))));
    let own: Vec<_> = own
        .into_iter()
        .filter_map(|(tensor, buffer)| Some((tensor?.1, buffer)))
        .collect();
    let mut clusters = sharing::clusters(&module.graphs[0], &own);
    clusters.extend(others.into_iter().map(|(_, buffer)| {
        vec![Member {
            value: Value::ABSENT,
            offset: 0,
            buffer,
        }]
    }));

    let best = best_placement(&clusters, inventory.buffers.len());
    let members = clusters
        .iter()
        .zip(best.starts)
        .flat_map(|(members, start)| {
            members
                .iter()
                .map(move |member| (member.value, start + member.offset as u64))
        });
    module.graphs[0].arena_offsets = members
        .filter(|&(value, _)| value != Value::ABSENT)
        .collect();
    Ok(())
}

fn best_placement(clusters: &[Vec<Member>], buffer_count: usize) -> Placement {
    let placements = first_orders(clusters)
        .into_iter()
        .map(|order| Placement::of(clusters, order));
    let mut best = placements
        .min_by_key(Placement::badness)
        .expect("there are several orders");
    for change in 0..(EFFORT / buffer_count.max(1)).min(MOST_CHANGES) {
        let Some(order) = best.changed_order(change) else {
            break;
        };
        let changed = Placement::of(clusters, order);
        if changed.badness() <= best.badness() {
            best = changed;
        }
    }
    best
}

fn span(members: &[Member]) -> u64 {
    members
        .iter()
        .map(|member| member.offset as u64 + member.buffer.bytes)
        .max()
        .unwrap_or(0)
}

/// A run of stripes does best with its result at one end of the arena, its input at the other, and the stripes between.
/// So some orders place every other tensor that comes in stripes first, and the others last.
fn first_orders(clusters: &[Vec<Member>]) -> Vec<Vec<usize>> {
    let birth = |&index: &usize| {
        clusters[index]
            .iter()
            .map(|member| member.buffer.first)
            .min()
    };
    let area = |&index: &usize| {
        clusters[index]
            .iter()
            .map(|member| {
                member.buffer.bytes * (member.buffer.last - member.buffer.first + 1) as u64
            })
            .sum::<u64>()
    };
    let mut by_size: Vec<_> = (0..clusters.len()).collect();
    by_size.sort_by_cached_key(|&index| Reverse(span(&clusters[index])));
    let mut by_area = by_size.clone();
    by_area.sort_by_cached_key(|index| Reverse(area(index)));
    let mut by_birth = by_size.clone();
    by_birth.sort_by_cached_key(birth);

    let is_striped = |&&index: &&usize| {
        clusters[index]
            .iter()
            .filter(|member| member.offset > 0)
            .count()
            > 0
            && span(&clusters[index]) >= span(&clusters[by_size[0]]) / 8
    };
    let striped: Vec<_> = by_birth.iter().filter(is_striped).copied().collect();
    let mut orders = vec![by_area, by_birth, by_size.clone()];
    for parity in [0, 1] {
        let mut turns = vec![1; clusters.len()];
        for (number, &index) in striped.iter().enumerate() {
            turns[index] = if number % 2 == parity { 0 } else { 2 };
        }
        let mut order = by_size.clone();
        order.sort_by_key(|&index| turns[index]);
        orders.push(order);
    }
    orders
}

struct Placement {
    order: Vec<usize>,
    /// By cluster.
    starts: Vec<u64>,
    extent: u64,
    /// The turns of the clusters that end at the top.
    highest: Vec<usize>,
}

impl Placement {
    fn of(clusters: &[Vec<Member>], order: Vec<usize>) -> Placement {
        let mut block = Block::for_buffers(clusters.iter().flatten().map(|member| &member.buffer));
        let mut starts = vec![0; clusters.len()];
        for &index in &order {
            starts[index] = lowest_start(&block, &clusters[index]);
            for member in &clusters[index] {
                block.take(&member.buffer, starts[index] + member.offset as u64);
            }
        }
        let ends: Vec<_> = order
            .iter()
            .map(|&index| starts[index] + span(&clusters[index]))
            .collect();
        let extent = ends.iter().copied().max().unwrap_or(0);
        let highest = (0..order.len())
            .filter(|&turn| ends[turn] == extent)
            .collect();
        Placement {
            order,
            starts,
            extent,
            highest,
        }
    }

    fn badness(&self) -> (u64, usize) {
        (self.extent, self.highest.len())
    }

    /// Successive changes spread evenly over the earlier turns: they step by the golden ratio.
    fn changed_order(&self, change: usize) -> Option<Vec<usize>> {
        let turn = *self
            .highest
            .get(change % self.highest.len().max(1))
            .filter(|&&turn| turn > 0)?;
        let earlier = ((change as f64 * 0.618_034).fract() * turn as f64) as usize;
        let mut order = self.order.clone();
        if change % 3 == 2 {
            // What stands in its way may as well go after it.
            order[earlier..=turn].rotate_left(1);
        } else {
            order[earlier..=turn].rotate_right(1);
        }
        Some(order)
    }
}

fn lowest_start(block: &Block, members: &[Member]) -> u64 {
    let mut start = 0;
    // How many members in a row have fitted at this start.
    let mut fitted = 0;
    for member in members.iter().cycle() {
        let offset = member.offset as u64;
        let lowest = block.lowest_gap(&member.buffer, start + offset) - offset;
        fitted = if lowest == start { fitted + 1 } else { 1 };
        start = lowest;
        if fitted == members.len() {
            break;
        }
    }
    start
}
