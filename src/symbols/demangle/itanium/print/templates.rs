//! Template arguments, the parameters that refer to them, and pack expansion.

use super::super::ast::{Node, NodeId, NodeList};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::Printer;

/// The arguments of a function template whose signature is being printed.
#[derive(Clone, Copy)]
pub(super) struct TemplateScope {
    args: NodeList,
    /// The scope that the arguments themselves are printed in.
    parent: ScopeId,
}

/// An index into the printer's scopes; `None` outside every template.
pub(super) type ScopeId = Option<u32>;

impl Printer<'_> {
    pub(super) fn new_scope(&mut self, args: NodeList) -> ScopeId {
        self.buffers.scopes.push(TemplateScope {
            args,
            parent: self.scope,
        });
        Some(self.buffers.scopes.len() as u32 - 1)
    }

    pub(super) fn in_scope<T>(&mut self, scope: ScopeId, print: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.scope, scope);
        let result = print(self);
        self.scope = outer;
        result
    }

    pub(super) fn template(&mut self, name: NodeId, args: NodeList) -> Result<()> {
        // The type in `operator T<int>` refers to the arguments after it.
        if let Node::Conversion(ty) = *self.tree.unscoped(name) {
            if let Node::Scoped(class, _) = self.tree[name] {
                self.wrapped("", class, "::")?;
            }
            let scope = self.new_scope(args);
            self.in_scope(scope, |printer| printer.wrapped("operator ", ty, ""))?;
        } else {
            self.node(name)?;
        }
        if self.last_byte() == b'<' {
            self.out.push(' ');
        }
        self.out.push('<');
        self.list(args)?;
        if self.last_byte() == b'>' {
            self.out.push(' ');
        }
        self.out.push('>');
        Ok(())
    }

    /// The argument for the parameter numbered `index`, and the scope to print it in.
    fn argument(&self, index: u32, scope: ScopeId) -> Result<(NodeId, ScopeId)> {
        let scope = self.buffers.scopes[scope.ok_or(Unsupported)? as usize];
        Ok((self.item(scope.args, index as usize)?, scope.parent))
    }

    fn item(&self, list: NodeList, index: usize) -> Result<NodeId> {
        self.tree.items(list).get(index).copied().ok_or(Unsupported)
    }

    /// Like [`Self::argument`], but picks the current element of a pack.
    pub(super) fn resolve(&self, index: u32, scope: ScopeId) -> Result<(NodeId, ScopeId)> {
        let (arg, parent) = self.argument(index, scope)?;
        match self.tree[arg] {
            Node::Pack(items) => Ok((self.item(items, self.pack_index)?, parent)),
            _ => Ok((arg, parent)),
        }
    }

    /// The scope for `param` behind a reference: c++filt keeps to the first it was seen in.
    pub(super) fn first_scope(&mut self, param: NodeId) -> Result<ScopeId> {
        for index in 0..self.buffers.first_scopes.len() {
            self.step()?;
            let (seen, scope) = self.buffers.first_scopes[index];
            if seen == param {
                return Ok(scope);
            }
        }
        self.buffers.first_scopes.push((param, self.scope));
        Ok(self.scope)
    }

    /// Prints `pattern` once for each element of the pack that it mentions.
    pub(super) fn expansion(&mut self, pattern: NodeId) -> Result<()> {
        let Some(len) = self.pack_len(pattern)? else {
            self.operand(pattern)?;
            self.text("...");
            return Ok(());
        };
        for index in 0..len {
            if index > 0 {
                self.text(", ");
            }
            self.pack_index = index;
            self.node(pattern)?;
        }
        Ok(())
    }

    /// The length of the first pack that `id` mentions and does not itself expand.
    pub(super) fn pack_len(&mut self, id: NodeId) -> Result<Option<usize>> {
        let tree = self.tree;
        if let Node::TemplateParam(index) = tree[id] {
            if self.in_lambda {
                return Ok(None);
            }
            let (argument, _) = self.argument(index, self.scope)?;
            return Ok(match tree[argument] {
                Node::Pack(items) => Some(tree.items(items).len()),
                _ => None,
            });
        }
        let (children, list) = children_with_packs(tree[id]);
        for &child in children.iter().flatten().chain(tree.items(list)) {
            if let Some(len) = self.descend(|printer| printer.pack_len(child))? {
                return Ok(Some(len));
            }
        }
        Ok(None)
    }
}

/// The children of `node` in which c++filt looks for a pack: up to three single ones, and then a list.
fn children_with_packs(node: Node) -> ([Option<NodeId>; 3], NodeList) {
    let none = NodeList::default();
    match node {
        Node::Conversion(a)
        | Node::Method(a, _)
        | Node::Prefixed(_, a)
        | Node::Pointer(a)
        | Node::Reference { to: a, .. }
        | Node::Qualified(a, _)
        | Node::Suffixed(a, _)
        | Node::Vector { element: a, .. }
        | Node::Keyword(_, a)
        | Node::Literal { ty: a, .. }
        | Node::Global(a)
        | Node::Unary(_, a)
        | Node::Postfix(_, a)
        | Node::PackSize(a) => ([Some(a), None, None], none),
        Node::Scoped(a, b)
        | Node::Local(a, b)
        | Node::Encoding(a, b)
        | Node::ConstructionVtable {
            base: a,
            derived: b,
        }
        | Node::MemberPointer {
            class: a,
            member: b,
        }
        | Node::Binary(_, a, b)
        | Node::Cast(a, b)
        | Node::NamedCast(_, a, b) => ([Some(a), Some(b), None], none),
        Node::Conditional(a, b, c) => ([Some(a), Some(b), Some(c)], none),
        Node::New {
            placement,
            ty,
            init,
        } => ([placement, Some(ty), init], none),
        Node::Array { element, len } => ([len, Some(element), None], none),
        Node::Template(a, list) | Node::Call(a, list) => ([Some(a), None, None], list),
        Node::Function {
            ret: a,
            params: list,
            ..
        }
        | Node::Braced(a, list) => ([a, None, None], list),
        Node::Pack(list) | Node::Operands(list) => ([None; 3], list),
        Node::Ident(_)
        | Node::TemplateParam(_)
        | Node::Fixed(_)
        | Node::DefaultArg(..)
        | Node::AbiTag(..)
        | Node::Constructor(_)
        | Node::Destructor(_)
        | Node::Operator(_)
        | Node::Lambda { .. }
        | Node::Unnamed(_)
        | Node::Builtin(..)
        | Node::Expansion(_)
        | Node::FunctionParam(_) => ([None; 3], none),
    }
}
