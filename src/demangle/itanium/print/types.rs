//! Types. C declarators wrap around what they declare, as in `void (*name)(int)`, so a type is
//! printed as a left part and, for functions and arrays, a right part.

use super::super::Error::Unsupported;
use super::super::Result;
use super::super::ast::{CONST, Id, LVALUE, NOEXCEPT, Node, Quals, RESTRICT, RVALUE, VOLATILE};
use super::Printer;
use super::templates::ScopeId;

/// What is left to print after a type's left part.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// Nothing.
    Plain,
    /// A parameter list. A pointer to this needs parentheses.
    Function,
    /// A dimension. A pointer to this needs parentheses.
    Array,
    /// A closing parenthesis and more.
    Open,
}

impl Printer<'_> {
    pub(super) fn ty(&mut self, id: Id) -> Result<()> {
        let shape = self.left(id, 0)?;
        // c++filt moves the `&` of `{lambda(void (*)())#1}&` into the parameter.
        if shape != Shape::Plain && self.in_declarator {
            return Err(Unsupported);
        }
        self.right_if(shape, id)
    }

    /// Prints the left part of `id`, without the qualifiers that `outer` is about to add.
    pub(super) fn left(&mut self, id: Id, outer: Quals) -> Result<Shape> {
        match self.tree[id] {
            Node::TemplateParam(index) if self.in_lambda => {
                self.numbered("auto:", index + 1, "");
                Ok(Shape::Plain)
            }
            Node::TemplateParam(index) => {
                let (arg, scope) = self.resolve(index, self.scope)?;
                self.descend(|printer| printer.in_scope(scope, |printer| printer.left(arg, outer)))
            }
            Node::Pointer(to) => self.indirection(to, "*"),
            Node::Reference { to, rvalue } => {
                let (to, rvalue, scope) = self.collapse(to, rvalue)?;
                let symbol = if rvalue { "&&" } else { "&" };
                self.in_scope(scope, |printer| printer.indirection(to, symbol))
            }
            Node::Qualified(inner, quals) => {
                let shape = self.inner_left(inner, outer | quals)?;
                let is_array_of_many = shape == Shape::Array && (outer | quals).count_ones() > 1;
                if shape == Shape::Function || is_array_of_many {
                    return Err(Unsupported);
                }
                self.qualifiers(quals & !outer);
                Ok(shape)
            }
            Node::Function { ret: None, .. } => Ok(Shape::Function),
            Node::Function { ret: Some(ret), .. } => {
                match self.inner_left(ret, 0)? {
                    Shape::Plain => self.out.push(' '),
                    Shape::Open => {}
                    Shape::Function | Shape::Array => return Err(Unsupported),
                }
                Ok(Shape::Function)
            }
            Node::Array { element, .. } => match self.inner_left(element, outer)? {
                Shape::Function => Err(Unsupported),
                _ => Ok(Shape::Array),
            },
            Node::MemberPointer { class, member } => self.member_pointer(class, member),
            Node::Suffixed(inner, suffix) => {
                self.scalar(inner)?;
                self.text(suffix);
                Ok(Shape::Plain)
            }
            Node::Vector { element, len } => {
                self.scalar(element)?;
                self.wrapped(" __vector(", len, ")")?;
                Ok(Shape::Plain)
            }
            _ => self.node(id).map(|()| Shape::Plain),
        }
    }

    /// The left part of the type that another is derived from.
    fn inner_left(&mut self, id: Id, outer: Quals) -> Result<Shape> {
        let was_in_declarator = std::mem::replace(&mut self.in_declarator, true);
        let shape = self.descend(|printer| printer.left(id, outer));
        self.in_declarator = was_in_declarator;
        shape
    }

    fn scalar(&mut self, id: Id) -> Result<()> {
        if self.inner_left(id, 0)? == Shape::Plain { Ok(()) } else { Err(Unsupported) }
    }

    fn indirection(&mut self, to: Id, symbol: &str) -> Result<Shape> {
        let shape = self.inner_left(to, 0)?;
        match shape {
            Shape::Function if matches!(self.last_byte(), b' ' | b'*') => self.text("("),
            Shape::Function | Shape::Array => self.text(" ("),
            Shape::Plain | Shape::Open => {}
        }
        self.text(symbol);
        Ok(if shape == Shape::Plain { shape } else { Shape::Open })
    }

    fn member_pointer(&mut self, class: Id, member: Id) -> Result<Shape> {
        let shape = self.inner_left(member, 0)?;
        self.text(match shape {
            Shape::Function if self.last_byte() == b' ' => "(",
            Shape::Function | Shape::Array => " (",
            Shape::Plain | Shape::Open => " ",
        });
        self.scalar(class)?;
        self.text("::*");
        Ok(if shape == Shape::Plain { shape } else { Shape::Open })
    }

    /// Merges a reference to a reference. Returns its target, kind and the scope to print it in.
    fn collapse(&mut self, to: Id, rvalue: bool) -> Result<(Id, bool, ScopeId)> {
        let (target, scope) = match self.tree[to] {
            Node::TemplateParam(index) if !self.in_lambda => {
                let scope = self.first_scope(to)?;
                (self.resolve(index, scope)?.0, scope)
            }
            _ => (to, self.scope),
        };
        Ok(match self.tree[target] {
            Node::Reference { to, rvalue: inner } => (to, rvalue && inner, scope),
            _ => (to, rvalue, scope),
        })
    }

    pub(super) fn right_if(&mut self, shape: Shape, id: Id) -> Result<()> {
        if shape == Shape::Plain { Ok(()) } else { self.right(id, Shape::Plain) }
    }

    /// Prints the right part of `id`, which follows a declarator of the shape `after`.
    fn right(&mut self, id: Id, after: Shape) -> Result<()> {
        self.descend(|printer| printer.right_part(id, after))
    }

    fn right_part(&mut self, id: Id, after: Shape) -> Result<()> {
        match self.tree[id] {
            Node::TemplateParam(index) if !self.in_lambda => {
                let (arg, scope) = self.resolve(index, self.scope)?;
                self.in_scope(scope, |printer| printer.right(arg, after))
            }
            Node::Pointer(to) | Node::MemberPointer { member: to, .. } => self.right(to, Shape::Open),
            Node::Reference { to, rvalue } => {
                let (to, _, scope) = self.collapse(to, rvalue)?;
                self.in_scope(scope, |printer| printer.right(to, Shape::Open))
            }
            Node::Qualified(inner, _) => self.right(inner, after),
            Node::Function { ret, params, quals } => {
                self.text(if after == Shape::Open { ")(" } else { "(" });
                self.list(params)?;
                self.out.push(')');
                self.qualifiers(quals);
                ret.map_or(Ok(()), |ret| self.right(ret, Shape::Function))
            }
            Node::Array { element, len } => {
                self.text(match after {
                    Shape::Open => ") [",
                    Shape::Array => "[",
                    Shape::Plain | Shape::Function => " [",
                });
                if let Some(len) = len {
                    self.node(len)?;
                }
                self.out.push(']');
                self.right(element, Shape::Array)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn qualifiers(&mut self, quals: Quals) {
        for (qual, text) in [
            (NOEXCEPT, " noexcept"),
            (CONST, " const"),
            (VOLATILE, " volatile"),
            (RESTRICT, " restrict"),
            (LVALUE, " &"),
            (RVALUE, " &&"),
        ] {
            if quals & qual != 0 {
                self.text(text);
            }
        }
    }
}
