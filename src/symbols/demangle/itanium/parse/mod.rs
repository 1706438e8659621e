//! Recursive descent from a mangled name to a [`Tree`]. Methods are named after the productions
//! of the ABI's grammar. Each consumes input and none backtracks, so the work is linear.
//!
//! ```text
//! _ZN3std6vectorIiE4swapERS1_ is std::vector<int>::swap(std::vector<int>&)
//!
//! N ... E    a nested name
//! 6vector    an identifier after its length
//! I i E      template arguments, here `int`
//! R S1_      a parameter: a reference to a substitution, which repeats the third name or type that was parsed
//! ```
//!
//! This file has the [`Parser`] and its primitives. [`names`], [`types`] and [`exprs`] have the productions.

mod exprs;
mod names;
mod types;

use super::ast::{InputRange, Node, NodeId, NodeList, Tree};
use super::error::Declined::{Limit, Unsupported};
use super::error::Result;

const MAX_DEPTH: u32 = 192;

#[derive(Default)]
pub(super) struct ParserBuffers {
    /// What `S_`, `S0_`, ... stand for.
    substitutions: Vec<NodeId>,
    /// The items of the lists still open, innermost last.
    open_items: Vec<NodeId>,
}

/// Parses the start of `name`, and returns the root and the unread rest. Unless `full`, it stops
/// before a function's signature.
pub(super) fn symbol<'a>(
    name: &'a str,
    full: bool,
    tree: &mut Tree,
    buffers: &mut ParserBuffers,
) -> Result<(NodeId, &'a str)> {
    let input = name.as_bytes();
    let mut parser = Parser::new(input, tree, buffers);
    let mut root = parser.mangled_name(full);
    // Only a whole parse shows which reading of an ambiguous scope is right, so the other gets one try.
    if root == Err(Unsupported) && parser.saw_ambiguous_scope {
        parser = Parser::new(input, tree, buffers);
        parser.scopes_are_types = true;
        root = parser.mangled_name(full);
    }
    let root = root?;
    let rest = name.get(parser.pos..).ok_or(Unsupported)?;
    Ok((root, rest))
}

struct Parser<'a> {
    input: &'a [u8],
    pos: usize,
    depth: u32,
    tree: &'a mut Tree,
    buffers: &'a mut ParserBuffers,
    /// The latest identifier outside template arguments, which constructors are named after.
    last_name: Option<NodeId>,
    /// In a conversion operator's type, arguments after `T_` belong to the operator.
    in_conversion: bool,
    /// `sr1a1b` is a whole `a::b` from older GCC, but the start of `sr1a1bE1c` in the ABI.
    saw_ambiguous_scope: bool,
    /// Whether to take GCC's reading of such scopes.
    scopes_are_types: bool,
}

impl<'a> Parser<'a> {
    fn new(input: &'a [u8], tree: &'a mut Tree, buffers: &'a mut ParserBuffers) -> Self {
        tree.clear();
        buffers.substitutions.clear();
        buffers.open_items.clear();
        Self {
            input,
            pos: 0,
            depth: 0,
            tree,
            buffers,
            last_name: None,
            in_conversion: false,
            saw_ambiguous_scope: false,
            scopes_are_types: false,
        }
    }

    /// The byte `ahead` places on, or 0 past the end.
    fn peek_at(&self, ahead: usize) -> u8 {
        self.input.get(self.pos + ahead).copied().unwrap_or(0)
    }

    fn peek(&self) -> u8 {
        self.peek_at(0)
    }

    fn peek_pair(&self) -> [u8; 2] {
        [self.peek_at(0), self.peek_at(1)]
    }

    fn next(&mut self) -> u8 {
        let byte = self.peek();
        self.pos += 1;
        byte
    }

    /// Consumes `byte` if it comes next, and returns whether it did.
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.pos += usize::from(found);
        found
    }

    fn eat_pair(&mut self, pair: &[u8; 2]) -> bool {
        let found = self.peek_pair() == *pair;
        self.pos += 2 * usize::from(found);
        found
    }

    fn expect(&mut self, byte: u8) -> Result<()> {
        if self.eat(byte) {
            Ok(())
        } else {
            Err(Unsupported)
        }
    }

    fn take_while(&mut self, class: impl Fn(u8) -> bool) -> InputRange {
        let start = self.pos as u32;
        while class(self.peek()) {
            self.pos += 1;
        }
        InputRange {
            start,
            end: self.pos as u32,
        }
    }

    /// A decimal number, small enough that adding to it cannot overflow.
    fn number(&mut self) -> Result<u32> {
        if !self.peek().is_ascii_digit() {
            return Err(Unsupported);
        }
        let mut value = 0;
        while let digit @ b'0'..=b'9' = self.peek() {
            if value >= 100_000_000 {
                return Err(Unsupported);
            }
            value = value * 10 + u32::from(digit - b'0');
            self.pos += 1;
        }
        Ok(value)
    }

    /// `_` is 0, `0_` is 1, and so on.
    fn index(&mut self) -> Result<u32> {
        let index = if self.peek() == b'_' {
            0
        } else {
            self.number()? + 1
        };
        self.expect(b'_')?;
        Ok(index)
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.tree.add(node)
    }

    /// Makes `id` the next substitution candidate.
    fn remember(&mut self, id: NodeId) -> NodeId {
        self.buffers.substitutions.push(id);
        id
    }

    /// Runs `parse` one level deeper. Every cycle in the grammar passes through here.
    fn descend<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(Limit);
        }
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        result
    }

    /// Parses items until `at_end` says that there are no more.
    fn list(
        &mut self,
        at_end: impl Fn(&mut Self) -> bool,
        item: impl Fn(&mut Self) -> Result<NodeId>,
    ) -> Result<NodeList> {
        let first = self.buffers.open_items.len();
        while !at_end(self) {
            let id = item(self)?;
            self.buffers.open_items.push(id);
        }
        let list = self.tree.add_list(&self.buffers.open_items[first..]);
        self.buffers.open_items.truncate(first);
        Ok(list)
    }
}
