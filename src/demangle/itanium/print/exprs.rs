//! Expressions. c++filt ignores precedence and puts every operand but a name in parentheses.

use super::super::Error::Unsupported;
use super::super::Result;
use super::super::ast::{Id, List, Node, Span};
use super::Printer;

impl Printer<'_> {
    pub(super) fn expression(&mut self, id: Id) -> Result<()> {
        match self.tree[id] {
            Node::Literal { ty, negative, digits } => self.literal(ty, negative, digits)?,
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
            Node::New { placement, ty, init } => {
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

    pub(super) fn operand(&mut self, id: Id) -> Result<()> {
        match self.tree[id] {
            // Of the fixed names, only the `std` abbreviations get parentheses.
            Node::Fixed(name) if !name.starts_with("std") => self.node(id),
            Node::Ident(_) | Node::Scoped(..) | Node::Braced(..) | Node::FunctionParam(_) => self.node(id),
            _ => self.wrapped("(", id, ")"),
        }
    }

    fn unary(&mut self, symbol: &str, operand: Id) -> Result<()> {
        self.text(symbol);
        // The address of an unqualified member function is shown without its signature.
        if let ("&", Node::Encoding(name, function)) = (symbol, self.tree[operand])
            && let Node::Scoped(..) = self.tree[name]
            && let Node::Function { quals: 0, .. } = self.tree[function]
        {
            return self.node(name);
        }
        self.operand(operand)
    }

    fn binary(&mut self, symbol: &str, left: Id, right: Id) -> Result<()> {
        // A bare `>` would seem to close a template argument list.
        let (open, close) = if symbol == ">" { ("(", ")") } else { ("", "") };
        self.text(open);
        self.operand(left)?;
        if symbol == "[]" {
            return self.wrapped("[", right, "]");
        }
        self.text(symbol);
        self.operand(right)?;
        self.text(close);
        Ok(())
    }

    fn call(&mut self, callee: Id, args: List) -> Result<()> {
        match self.tree[callee] {
            Node::Encoding(name, function) => match self.tree[function] {
                Node::Function { quals: quals @ 1.., .. } => {
                    self.wrapped("(", name, "")?;
                    self.qualifiers(quals);
                    self.text(")");
                }
                _ => self.operand(name)?,
            },
            _ => self.operand(callee)?,
        }
        self.text("(");
        self.list(args)?;
        self.text(")");
        Ok(())
    }

    fn literal(&mut self, ty: Id, negative: bool, digits: Span) -> Result<()> {
        let code = if let Node::Builtin(code, _) = self.tree[ty] { code } else { 0 };
        let value = &self.input.as_bytes()[digits.start as usize..digits.end as usize];
        let (before, after) = match (code, value) {
            (b'b', b"0" | b"1") if !negative => {
                self.text(if value == b"0" { "false" } else { "true" });
                return Ok(());
            }
            (b'i', _) => ("", ""),
            (b'j', _) => ("", "u"),
            (b'l', _) => ("", "l"),
            (b'm', _) => ("", "ul"),
            (b'x', _) => ("", "ll"),
            (b'y', _) => ("", "ull"),
            _ => {
                self.wrapped("(", ty, ")")?;
                // Floating-point values are shown as the bits they are mangled as.
                if matches!(code, b'd'..=b'g') { ("[", "]") } else { ("", "") }
            }
        };
        if negative {
            self.text("-");
        }
        self.text(before);
        self.span(digits)?;
        self.text(after);
        Ok(())
    }
}
