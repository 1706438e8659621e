//! Types. C declarators wrap around what they declare, as in `void (*name)(int)`, so a type is
//! printed as a left part and, for functions and arrays, a right part.
//!
//! ```text
//! void (*    name    )(int)
//! left               right
//! ```

use super::super::ast::{
    CONST, LVALUE, NOEXCEPT, Node, NodeId, Qualifiers, RESTRICT, RVALUE, VOLATILE,
};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::Printer;
use super::templates::ScopeId;

/// What is left to print after a type's left part.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RightPart {
    Nothing,
    /// A function's parameter list. A pointer to this needs parentheses.
    Parameters,
    /// An array's dimension. A pointer to this needs parentheses.
    Dimension,
    /// A closing parenthesis and more.
    Parenthesis,
}

impl RightPart {
    /// The right part of a pointer or a reference to a type that has this one.
    fn behind_pointer(self) -> Self {
        match self {
            Self::Nothing => Self::Nothing,
            _ => Self::Parenthesis,
        }
    }
}

impl Printer<'_> {
    pub(super) fn ty(&mut self, id: NodeId) -> Result<()> {
        let right_part = self.left(id, 0)?;
        // c++filt moves the `&` of `{lambda(void (*)())#1}&` into the parameter.
        if right_part != RightPart::Nothing && self.in_declarator {
            return Err(Unsupported);
        }
        self.finish_type(right_part, id)
    }

    /// Prints the left part of `id`, without the qualifiers that `outer` is about to add.
    pub(super) fn left(&mut self, id: NodeId, outer: Qualifiers) -> Result<RightPart> {
        match self.tree[id] {
            Node::TemplateParam(index) if self.in_lambda => {
                self.numbered("auto:", index + 1, "");
                Ok(RightPart::Nothing)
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
            Node::Qualified(inner, qualifiers) => {
                let right_part = self.inner_left(inner, outer | qualifiers)?;
                let is_array_of_many =
                    right_part == RightPart::Dimension && (outer | qualifiers).count_ones() > 1;
                if right_part == RightPart::Parameters || is_array_of_many {
                    return Err(Unsupported);
                }
                self.qualifiers(qualifiers & !outer);
                Ok(right_part)
            }
            Node::Function { ret: None, .. } => Ok(RightPart::Parameters),
            Node::Function { ret: Some(ret), .. } => {
                match self.inner_left(ret, 0)? {
                    RightPart::Nothing => self.out.push(' '),
                    RightPart::Parenthesis => {}
                    RightPart::Parameters | RightPart::Dimension => return Err(Unsupported),
                }
                Ok(RightPart::Parameters)
            }
            Node::Array { element, .. } => match self.inner_left(element, outer)? {
                RightPart::Parameters => Err(Unsupported),
                _ => Ok(RightPart::Dimension),
            },
            Node::MemberPointer { class, member } => self.member_pointer(class, member),
            Node::Suffixed(inner, suffix) => {
                self.scalar(inner)?;
                self.text(suffix);
                Ok(RightPart::Nothing)
            }
            Node::Vector { element, len } => {
                self.scalar(element)?;
                self.wrapped(" __vector(", len, ")")?;
                Ok(RightPart::Nothing)
            }
            _ => {
                self.node(id)?;
                Ok(RightPart::Nothing)
            }
        }
    }

    /// The left part of the type that another is derived from.
    fn inner_left(&mut self, id: NodeId, outer: Qualifiers) -> Result<RightPart> {
        let was_in_declarator = std::mem::replace(&mut self.in_declarator, true);
        let right_part = self.descend(|printer| printer.left(id, outer));
        self.in_declarator = was_in_declarator;
        right_part
    }

    /// Prints a type that must have no right part.
    fn scalar(&mut self, id: NodeId) -> Result<()> {
        if self.inner_left(id, 0)? == RightPart::Nothing {
            Ok(())
        } else {
            Err(Unsupported)
        }
    }

    /// The left part of a pointer or a reference.
    fn indirection(&mut self, to: NodeId, symbol: &str) -> Result<RightPart> {
        let right_part = self.inner_left(to, 0)?;
        match right_part {
            RightPart::Parameters if matches!(self.last_byte(), b' ' | b'*') => self.text("("),
            RightPart::Parameters | RightPart::Dimension => self.text(" ("),
            RightPart::Nothing | RightPart::Parenthesis => {}
        }
        self.text(symbol);
        Ok(right_part.behind_pointer())
    }

    fn member_pointer(&mut self, class: NodeId, member: NodeId) -> Result<RightPart> {
        let right_part = self.inner_left(member, 0)?;
        self.text(match right_part {
            RightPart::Parameters if self.last_byte() == b' ' => "(",
            RightPart::Parameters | RightPart::Dimension => " (",
            RightPart::Nothing | RightPart::Parenthesis => " ",
        });
        self.scalar(class)?;
        self.text("::*");
        Ok(right_part.behind_pointer())
    }

    /// Merges a reference to a reference. Returns its target, kind and the scope to print it in.
    fn collapse(&mut self, to: NodeId, rvalue: bool) -> Result<(NodeId, bool, ScopeId)> {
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

    /// Prints the right part of `id`, if [`Self::left`] said that it has one.
    pub(super) fn finish_type(&mut self, right_part: RightPart, id: NodeId) -> Result<()> {
        if right_part == RightPart::Nothing {
            Ok(())
        } else {
            self.right(id, RightPart::Nothing)
        }
    }

    /// Prints the right part of `id`. `after` is the kind of right part that comes just before it.
    fn right(&mut self, id: NodeId, after: RightPart) -> Result<()> {
        self.descend(|printer| printer.right_of_node(id, after))
    }

    fn right_of_node(&mut self, id: NodeId, after: RightPart) -> Result<()> {
        match self.tree[id] {
            Node::TemplateParam(index) if !self.in_lambda => {
                let (arg, scope) = self.resolve(index, self.scope)?;
                self.in_scope(scope, |printer| printer.right(arg, after))
            }
            Node::Pointer(to) | Node::MemberPointer { member: to, .. } => {
                self.right(to, RightPart::Parenthesis)
            }
            Node::Reference { to, rvalue } => {
                let (to, _, scope) = self.collapse(to, rvalue)?;
                self.in_scope(scope, |printer| printer.right(to, RightPart::Parenthesis))
            }
            Node::Qualified(inner, _) => self.right(inner, after),
            Node::Function {
                ret,
                params,
                qualifiers,
            } => {
                self.text(if after == RightPart::Parenthesis {
                    ")("
                } else {
                    "("
                });
                self.list(params)?;
                self.out.push(')');
                self.qualifiers(qualifiers);
                match ret {
                    Some(ret) => self.right(ret, RightPart::Parameters),
                    None => Ok(()),
                }
            }
            Node::Array { element, len } => {
                self.text(match after {
                    RightPart::Parenthesis => ") [",
                    RightPart::Dimension => "[",
                    RightPart::Nothing | RightPart::Parameters => " [",
                });
                if let Some(len) = len {
                    self.node(len)?;
                }
                self.out.push(']');
                self.right(element, RightPart::Dimension)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn qualifiers(&mut self, qualifiers: Qualifiers) {
        for (qualifier, text) in [
            (NOEXCEPT, " noexcept"),
            (CONST, " const"),
            (VOLATILE, " volatile"),
            (RESTRICT, " restrict"),
            (LVALUE, " &"),
            (RVALUE, " &&"),
        ] {
            if qualifiers & qualifier != 0 {
                self.text(text);
            }
        }
    }
}
