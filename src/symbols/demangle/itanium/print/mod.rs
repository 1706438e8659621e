//! Prints a [`Tree`] in c++filt's notation. This file has the entry point, names and lists.

mod exprs;
mod templates;
mod types;

use std::fmt::Write;

use super::super::bounded::MAX_LEN;
use super::ast::{InputRange, Node, NodeId, NodeList, Tree};
use super::error::Declined::{Limit, Unsupported};
use super::error::Result;
use templates::{ScopeId, TemplateScope};

const MAX_DEPTH: u32 = 256;
/// Empty packs print nothing, so the output limit alone would not bound the work.
const MAX_STEPS: u32 = 1 << 18;

#[derive(Default)]
pub(super) struct PrinterBuffers {
    scopes: Vec<TemplateScope>,
    /// The scope in which each template parameter was first printed behind a reference.
    first_scopes: Vec<(NodeId, ScopeId)>,
}

pub(super) fn symbol(
    input: &str,
    tree: &Tree,
    root: NodeId,
    buffers: &mut PrinterBuffers,
    out: &mut String,
) -> Result<()> {
    buffers.scopes.clear();
    buffers.first_scopes.clear();
    let mut printer = Printer {
        input,
        tree,
        buffers,
        max_len: out.len() + MAX_LEN,
        out,
        depth: 0,
        steps: 0,
        scope: None,
        pack_index: 0,
        in_lambda: false,
        in_declarator: false,
        comma_dropped_at: usize::MAX,
    };
    printer.node(root)
}

struct Printer<'a> {
    input: &'a str,
    tree: &'a Tree,
    buffers: &'a mut PrinterBuffers,
    out: &'a mut String,
    max_len: usize,
    depth: u32,
    steps: u32,
    /// Where template parameters find their arguments.
    scope: ScopeId,
    /// Which element of a pack is, or last was, being expanded.
    pack_index: usize,
    /// In a lambda's signature, template parameters stand for `auto`.
    in_lambda: bool,
    /// Inside the base type of a pointer, reference or the like.
    in_declarator: bool,
    /// Where the comma before an empty pack was last taken back.
    comma_dropped_at: usize,
}

impl Printer<'_> {
    fn text(&mut self, text: &str) {
        self.out.push_str(text);
    }

    fn input_text(&mut self, range: InputRange) -> Result<()> {
        let text = self
            .input
            .get(range.start as usize..range.end as usize)
            .ok_or(Unsupported)?;
        self.text(text);
        Ok(())
    }

    fn numbered(&mut self, before: &str, number: u32, after: &str) {
        self.text(before);
        // Writing to a `String` cannot fail.
        let _ = write!(self.out, "{number}");
        self.text(after);
    }

    /// The last byte printed. c++filt still sees the space of a dropped `, ` here.
    fn last_byte(&self) -> u8 {
        match self.out.as_bytes().last() {
            Some(&byte) if self.out.len() != self.comma_dropped_at => byte,
            _ => b' ',
        }
    }

    /// Accounts for one unit of work.
    fn step(&mut self) -> Result<()> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.out.len() > self.max_len {
            Err(Limit)
        } else {
            Ok(())
        }
    }

    /// Runs `visit` one level deeper. All recursion passes through here.
    fn descend<T>(&mut self, visit: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.step()?;
        if self.depth == MAX_DEPTH {
            return Err(Limit);
        }
        self.depth += 1;
        let result = visit(self);
        self.depth -= 1;
        result
    }

    /// Runs `print` for something that a declarator around it does not reach into.
    fn outside_declarator(&mut self, print: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outer = std::mem::replace(&mut self.in_declarator, false);
        let result = print(self);
        self.in_declarator = outer;
        result
    }

    #[inline]
    fn node(&mut self, id: NodeId) -> Result<()> {
        // Most nodes are leaves, which are worth sparing a call.
        match self.tree[id] {
            Node::Ident(range) => self.input_text(range)?,
            Node::Fixed(text) | Node::Builtin(_, text) => self.text(text),
            _ => return self.descend(|printer| printer.inner_node(id)),
        }
        self.step()
    }

    /// Prints the node `id` between two pieces of text.
    fn wrapped(&mut self, before: &str, id: NodeId, after: &str) -> Result<()> {
        self.text(before);
        self.node(id)?;
        self.text(after);
        Ok(())
    }

    fn inner_node(&mut self, id: NodeId) -> Result<()> {
        match self.tree[id] {
            Node::Scoped(scope, name) | Node::Local(scope, name) => {
                self.node(scope)?;
                self.text("::");
                self.node(name)
            }
            Node::Template(name, args) => {
                self.outside_declarator(|printer| printer.template(name, args))
            }
            Node::Encoding(name, function) => {
                self.outside_declarator(|printer| printer.encoding(name, function))
            }
            Node::Pack(items) | Node::Operands(items) => self.list(items),
            Node::Expansion(pattern) => self.expansion(pattern),
            Node::Pointer(_)
            | Node::Reference { .. }
            | Node::Qualified(..)
            | Node::Suffixed(..)
            | Node::Function { .. }
            | Node::Array { .. }
            | Node::Vector { .. }
            | Node::MemberPointer { .. }
            | Node::TemplateParam(_) => self.ty(id),
            _ => self.name_or_expression(id),
        }
    }

    fn name_or_expression(&mut self, id: NodeId) -> Result<()> {
        match self.tree[id] {
            Node::Constructor(class) => self.node(class)?,
            Node::Destructor(class) => self.wrapped("~", class, "")?,
            Node::Prefixed(text, target) => self.wrapped(text, target, "")?,
            Node::Conversion(ty) => self.wrapped("operator ", ty, "")?,
            Node::Unnamed(number) => self.numbered("{unnamed type#", number, "}"),
            Node::Operator(operator) => {
                let is_word = operator
                    .symbol
                    .starts_with(|c: char| c.is_ascii_lowercase());
                self.text(if is_word { "operator " } else { "operator" });
                self.text(operator.symbol);
            }
            Node::AbiTag(name, tag) => {
                self.node(name)?;
                self.wrapped("[abi:", tag, "]")?;
            }
            Node::Lambda { params, number } => {
                self.text("{lambda(");
                let outer = std::mem::replace(&mut self.in_lambda, true);
                self.list(params)?;
                self.in_lambda = outer;
                self.numbered(")#", number, "}");
            }
            Node::DefaultArg(number, entity) => {
                self.numbered("{default arg#", number, "}::");
                self.node(entity)?;
            }
            Node::Method(name, qualifiers) => {
                self.node(name)?;
                self.qualifiers(qualifiers);
            }
            Node::ConstructionVtable { base, derived } => {
                self.wrapped("construction vtable for ", base, "-in-")?;
                self.node(derived)?;
            }
            _ => self.expression(id)?,
        }
        Ok(())
    }

    /// Prints a function's name inside its type. Template parameters in the type refer to the name's arguments.
    fn encoding(&mut self, name: NodeId, function: NodeId) -> Result<()> {
        let outer = self.scope;
        let inner = match self.tree.as_template(name) {
            Some((_, args)) => self.new_scope(args),
            None => outer,
        };
        let right_part = self.in_scope(inner, |printer| printer.left(function, 0))?;
        self.node(name)?;
        self.in_scope(inner, |printer| printer.finish_type(right_part, function))
    }

    /// Like c++filt, keeps the commas around an empty pack unless only empty packs follow.
    fn list(&mut self, list: NodeList) -> Result<()> {
        let Some((&first, rest)) = self.tree.items(list).split_first() else {
            return Ok(());
        };
        self.node(first)?;
        let mut end = self.out.len();
        for &item in rest {
            self.text(", ");
            let start = self.out.len();
            self.node(item)?;
            if self.out.len() > start {
                end = self.out.len();
            }
        }
        if self.out.len() > end {
            self.out.truncate(end);
            self.comma_dropped_at = end;
        }
        Ok(())
    }
}
