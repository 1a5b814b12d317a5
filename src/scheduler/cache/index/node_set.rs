use std::ops::{BitAnd, BitOrAssign, Sub, SubAssign};

use roaring::RoaringBitmap;

/// A node's slot in the cache. Among equally good nodes, the lowest wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);

impl NodeId {
    pub(in crate::scheduler::cache) fn new(slot: usize) -> Self {
        Self(crate::model::count(slot))
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSet(RoaringBitmap);

impl NodeSet {
    pub fn insert(&mut self, node: NodeId) {
        self.0.insert(node.0);
    }

    pub fn remove(&mut self, node: NodeId) {
        self.0.remove(node.0);
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.0.contains(node.0)
    }

    pub fn len(&self) -> usize {
        usize::try_from(self.0.len()).unwrap_or(usize::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn intersects(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    pub fn first(&self) -> Option<NodeId> {
        self.0.min().map(NodeId)
    }

    pub fn iter(&self) -> impl Iterator<Item = NodeId> + use<'_> {
        self.0.iter().map(NodeId)
    }

    pub fn into_ids(self) -> impl Iterator<Item = NodeId> {
        self.0.into_iter().map(NodeId)
    }
}

impl FromIterator<NodeId> for NodeSet {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        Self(nodes.into_iter().map(|node| node.0).collect())
    }
}

impl BitAnd for &NodeSet {
    type Output = NodeSet;

    fn bitand(self, other: Self) -> NodeSet {
        // A few lookups cost less than a merge with a long list.
        let (few, many) = if self.len() <= other.len() {
            (self, other)
        } else {
            (other, self)
        };
        if few.len() * 32 < many.len() {
            return few.iter().filter(|node| many.contains(*node)).collect();
        }
        NodeSet(&self.0 & &other.0)
    }
}

impl Sub for &NodeSet {
    type Output = NodeSet;

    fn sub(self, other: Self) -> NodeSet {
        if self.len() * 32 < other.len() {
            return self.iter().filter(|node| !other.contains(*node)).collect();
        }
        NodeSet(&self.0 - &other.0)
    }
}

impl BitOrAssign<&Self> for NodeSet {
    fn bitor_assign(&mut self, other: &Self) {
        if other.len() * 32 < self.len() {
            self.0.extend(&other.0);
        } else {
            self.0 |= &other.0;
        }
    }
}

impl SubAssign<&Self> for NodeSet {
    fn sub_assign(&mut self, other: &Self) {
        if other.len() * 32 < self.len() {
            other.iter().for_each(|node| self.remove(node));
        } else {
            self.0 -= &other.0;
        }
    }
}
