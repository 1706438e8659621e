//! Expressions, as found in template arguments and `decltype`.

use super::super::ast::{Node, NodeId, NodeList};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::super::operators::{self, Arity};
use super::Parser;
use super::names::Position;

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<NodeId> {
        self.descend(|parser| match parser.peek_pair() {
            [b'L', _] => parser.primary_expression(),
            [b'T', _] => parser.template_param(),
            [b's', b'r'] => parser.scoped_name(),
            [b'0'..=b'9', _] | [b'o', b'n'] => parser.simple_name(),
            code => {
                parser.pos += 2;
                let node = parser.operation(code)?;
                Ok(parser.add(node))
            }
        })
    }

    fn expressions(&mut self) -> Result<NodeList> {
        self.list(|parser| parser.eat(b'E'), Self::expression)
    }

    /// What follows the two-letter `code` of an expression.
    fn operation(&mut self, code: [u8; 2]) -> Result<Node> {
        Ok(match &code {
            b"fp" if self.eat(b'T') => Node::Fixed("this"),
            b"fp" => Node::FunctionParam(self.index()? + 1),
            b"sp" => Node::Expansion(self.expression()?),
            b"sZ" => Node::PackSize(self.expression()?),
            b"st" => Node::Keyword("sizeof", self.ty()?),
            b"at" if self.peek() == b'T' => Node::Keyword("alignof", self.template_param()?),
            b"sz" => Node::Unary(&operators::SIZEOF, self.expression()?),
            b"az" => Node::Unary(&operators::ALIGNOF, self.expression()?),
            b"gs" => Node::Global(self.expression()?),
            b"cl" => Node::Call(self.expression()?, self.expressions()?),
            b"il" => Node::Braced(None, self.expressions()?),
            b"tl" => Node::Braced(Some(self.ty()?), self.expressions()?),
            b"qu" => Node::Conditional(self.expression()?, self.expression()?, self.expression()?),
            b"sc" => self.named_cast("static_cast")?,
            b"dc" => self.named_cast("dynamic_cast")?,
            b"cc" => self.named_cast("const_cast")?,
            b"rc" => self.named_cast("reinterpret_cast")?,
            b"cv" => self.cast()?,
            b"nw" => self.new_expression()?,
            _ => self.operator_expression(code)?,
        })
    }

    fn operator_expression(&mut self, code: [u8; 2]) -> Result<Node> {
        let operator = operators::lookup(code).ok_or(Unsupported)?;
        Ok(match (&code, operator.arity) {
            (b"pp" | b"mm", _) if !self.eat(b'_') => Node::Postfix(operator, self.expression()?),
            (b"dt" | b"pt", _) => {
                let object = self.expression()?;
                let is_scoped = matches!(&self.peek_pair(), b"sr" | b"gs");
                let member = if is_scoped {
                    self.expression()?
                } else {
                    self.simple_name()?
                };
                Node::Binary(operator, object, member)
            }
            (_, Arity::Unary) => Node::Unary(operator, self.expression()?),
            (_, Arity::Binary) => Node::Binary(operator, self.expression()?, self.expression()?),
            (_, Arity::Special) => return Err(Unsupported),
        })
    }

    fn named_cast(&mut self, keyword: &'static str) -> Result<Node> {
        Ok(Node::NamedCast(keyword, self.ty()?, self.expression()?))
    }

    fn cast(&mut self) -> Result<Node> {
        let ty = self.ty()?;
        if !self.eat(b'_') {
            return Ok(Node::Cast(ty, self.expression()?));
        }
        Ok(Node::Cast(ty, self.operands(b'E')?))
    }

    fn new_expression(&mut self) -> Result<Node> {
        let placement = if self.eat(b'_') {
            None
        } else {
            Some(self.operands(b'_')?)
        };
        let ty = self.ty()?;
        let init = if self.eat_pair(b"pi") {
            Some(self.operands(b'E')?)
        } else {
            self.expect(b'E')?;
            None
        };
        Ok(Node::New {
            placement,
            ty,
            init,
        })
    }

    fn operands(&mut self, end: u8) -> Result<NodeId> {
        let operands = self.list(|parser| parser.eat(end), Self::expression)?;
        Ok(self.add(Node::Operands(operands)))
    }

    /// An identifier or operator, with its template arguments.
    fn simple_name(&mut self) -> Result<NodeId> {
        let name = self.base_name()?;
        self.with_template_args(name)
    }

    fn base_name(&mut self) -> Result<NodeId> {
        self.eat_pair(b"on");
        match self.peek_pair() {
            [b'c', b'v'] => Err(Unsupported),
            _ => self.unqualified_name(),
        }
    }

    /// `sr`, then a scope and a name in it.
    fn scoped_name(&mut self) -> Result<NodeId> {
        self.pos += 2;
        let scope = if self.peek().is_ascii_digit() && !self.scopes_are_types {
            self.saw_ambiguous_scope = true;
            let mut scope = self.unqualified_name()?;
            while !self.eat(b'E') {
                scope = self.extend_prefix(scope)?;
            }
            scope
        } else {
            self.ty()?
        };
        let name = self.base_name()?;
        let scoped = self.add(Node::Scoped(scope, name));
        self.with_template_args(scoped)
    }

    /// `L`, then a mangled name, `nullptr` or a literal, and then `E`.
    fn primary_expression(&mut self) -> Result<NodeId> {
        self.pos += 1;
        let id = if self.eat_pair(b"_Z") || self.eat(b'Z') {
            self.encoding(Position::Inner)?
        } else if self.peek_pair() == *b"Dn" && self.peek_at(2) == b'E' {
            self.ty()?
        } else {
            self.literal()?
        };
        self.expect(b'E')?;
        Ok(id)
    }

    fn literal(&mut self) -> Result<NodeId> {
        let ty = self.ty()?;
        let negative = self.eat(b'n');
        let digits = self.take_while(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if digits.start == digits.end {
            return Err(Unsupported);
        }
        Ok(self.add(Node::Literal {
            ty,
            negative,
            digits,
        }))
    }
}
