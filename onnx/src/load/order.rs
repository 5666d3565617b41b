//! Which of a graph's nodes run, in what order, and when each value is freed.

use std::collections::{BTreeSet, HashMap};

use crate::program::{Block, Id};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Waiting,
    Begun,
    Done,
}

/// Keeps the file's order where it can. Values before `first` are those of enclosing graphs. The
/// error names a node on a cycle.
pub fn arrange(mut block: Block, first: Id) -> Result<Block, String> {
    let nodes = std::mem::take(&mut block.nodes);
    let made = nodes
        .iter()
        .enumerate()
        .flat_map(|(place, node)| node.outputs.iter().flatten().map(move |&id| (id, place)));
    let makers: HashMap<Id, usize> = made.collect();
    let needs = |place: usize| {
        nodes[place]
            .reads()
            .filter_map(|id| makers.get(&id).copied())
    };

    let (mut live, mut stack) = (
        BTreeSet::new(),
        Vec::from_iter(
            block
                .outputs
                .iter()
                .filter_map(|id| makers.get(id).copied()),
        ),
    );
    while let Some(place) = stack.pop() {
        if live.insert(place) {
            stack.extend(needs(place));
        }
    }
    let (mut visits, mut order) = (vec![Visit::Waiting; nodes.len()], Vec::new());
    let mut stack = Vec::from_iter(live.into_iter().rev().map(|place| (place, false)));
    while let Some((place, is_ready)) = stack.pop() {
        match (visits[place], is_ready) {
            (_, true) => {
                visits[place] = Visit::Done;
                order.push(place);
            }
            (Visit::Waiting, _) => {
                visits[place] = Visit::Begun;
                stack.push((place, true));
                stack.extend(needs(place).map(|place| (place, false)));
            }
            (Visit::Begun, _) => return Err(nodes[place].name.clone()),
            (Visit::Done, _) => {}
        }
    }

    let mut nodes = Vec::from_iter(nodes.into_iter().map(Some));
    block.nodes = order
        .into_iter()
        .filter_map(|place| nodes[place].take())
        .collect();
    let mut needed = BTreeSet::from_iter(block.outputs.iter().copied());
    for node in block.nodes.iter_mut().rev() {
        let touched = node.reads().chain(node.outputs.iter().flatten().copied());
        node.frees = touched
            .filter(|&id| needed.insert(id) && id >= first)
            .collect();
    }
    block.captures = needed.range(..first).copied().collect();
    Ok(block)
}
