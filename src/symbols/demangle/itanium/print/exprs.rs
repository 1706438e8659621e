//! Expressions. c++filt ignores precedence and puts every operand but a name in parentheses.

use super::super::ast::{InputRange, Node, NodeId, NodeList};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::Printer;

impl Printer<'_> {
    pub(super) fn expression(&mut self, id: NodeId) -> Result<()> {
        match self.tree[id] {
            Node::Literal {
                ty,
                negative,
                digits,
            } => self.literal(ty, negative, digits)?,
            Node::FunctionParam(number) => self.numbered("{parm#", number, "}"),
            Node::Global(name) => self.wrapped("::", name, "")?,
            Node::Binary(operator, left, right) => self.binary(operator.symbol, left, right)?,
            Node::Call(callee, args) => self.call(callee, args)?,
            Node::Unary(operator, operand) => self.unary(operator.symbol, operand)?,
            Node::Keyword(keyword, operand) => {
                self.text(keyword);
                self.wrapped(" (", operand, ")")?;
            }
            Node::Postfix(operator, operand) => {
                self.operand(operand)?;
                self.text(operator.symbol);
            }
            Node::Conditional(condition, then, otherwise) => {
                self.binary("?", condition, then)?;
                self.text(" : ");
                self.operand(otherwise)?;
            }
            Node::Cast(ty, operand) => {
                self.wrapped("(", ty, ")")?;
                self.operand(operand)?;
            }
            Node::NamedCast(keyword, ty, operand) => {
                self.text(keyword);
                self.wrapped("<", ty, ">")?;
                self.wrapped("(", operand, ")")?;
            }
            Node::Braced(ty, items) => {
                if let Some(ty) = ty {
                    self.node(ty)?;
                }
                self.text("{");
                self.list(items)?;
                self.text("}");
            }
            Node::New {
                placement,
                ty,
                init,
            } => {
                self.text("new ");
                if let Some(placement) = placement {
                    self.wrapped("(", placement, ") ")?;
                }
                self.node(ty)?;
                if let Some(init) = init {
                    self.operand(init)?;
                }
            }
            Node::PackSize(pack) => {
                let len = self.pack_len(pack)?.unwrap_or(0);
                self.numbered("", len as u32, "");
            }
            _ => return Err(Unsupported),
        }
        Ok(())
    }

    pub(super) fn operand(&mut self, id: NodeId) -> Result<()> {
        match self.tree[id] {
            // Of the fixed names, only the `std` abbreviations get parentheses.
            Node::Fixed(name) if !name.starts_with("std") => self.node(id),
            Node::Ident(_) | Node::Scoped(..) | Node::Braced(..) | Node::FunctionParam(_) => {
                self.node(id)
            }
            _ => self.wrapped("(", id, ")"),
        }
    }

    fn unary(&mut self, symbol: &str, operand: NodeId) -> Result<()> {
        self.text(symbol);
        // The address of an unqualified member function is shown without its signature.
        if let ("&", Node::Encoding(name, function)) = (symbol, self.tree[operand])
            && let Node::Scoped(..) = self.tree[name]
            && let Node::Function { qualifiers: 0, .. } = self.tree[function]
        {
            return self.node(name);
        }
        self.operand(operand)
    }

    fn binary(&mut self, symbol: &str, left: NodeId, right: NodeId) -> Result<()> {
        // A bare `>` would seem to close a template argument list.
        let needs_parentheses = symbol == ">";
        if needs_parentheses {
            self.text("(");
        }
        self.operand(left)?;
        if symbol == "[]" {
            return self.wrapped("[", right, "]");
        }
        self.text(symbol);
        self.operand(right)?;
        if needs_parentheses {
            self.text(")");
        }
        Ok(())
    }

    fn call(&mut self, callee: NodeId, args: NodeList) -> Result<()> {
        self.callee(callee)?;
        self.text("(");
        self.list(args)?;
        self.text(")");
        Ok(())
    }

    /// A function that is called by its mangled name is shown with its qualifiers, but without its parameter types.
    fn callee(&mut self, id: NodeId) -> Result<()> {
        let Node::Encoding(name, function) = self.tree[id] else {
            return self.operand(id);
        };
        match self.tree[function] {
            Node::Function { qualifiers, .. } if qualifiers != 0 => {
                self.wrapped("(", name, "")?;
                self.qualifiers(qualifiers);
                self.text(")");
                Ok(())
            }
            _ => self.operand(name),
        }
    }

    fn literal(&mut self, ty: NodeId, negative: bool, digits: InputRange) -> Result<()> {
        let type_code = match self.tree[ty] {
            Node::Builtin(code, _) => code,
            _ => 0,
        };
        let value = &self.input.as_bytes()[digits.start as usize..digits.end as usize];
        if type_code == b'b' && !negative && matches!(value, b"0" | b"1") {
            self.text(if value == b"0" { "false" } else { "true" });
            return Ok(());
        }
        let suffix = integer_suffix(type_code);
        if suffix.is_none() {
            self.wrapped("(", ty, ")")?;
        }
        if negative {
            self.text("-");
        }
        // Floating-point values are shown as the bits that they are mangled as.
        let is_floating_point = matches!(type_code, b'd'..=b'g');
        if is_floating_point {
            self.text("[");
            self.input_text(digits)?;
            self.text("]");
        } else {
            self.input_text(digits)?;
            self.text(suffix.unwrap_or(""));
        }
        Ok(())
    }
}

/// What follows a literal of this built-in type. `None` for a type that is shown as a cast.
fn integer_suffix(type_code: u8) -> Option<&'static str> {
    Some(match type_code {
        b'i' => "",
        b'j' => "u",
        b'l' => "l",
        b'm' => "ul",
        b'x' => "ll",
        b'y' => "ull",
        _ => return None,
    })
}
