//! Types and template arguments.

use super::super::ast::{
    CONST, LVALUE, NOEXCEPT, Node, NodeId, NodeList, Qualifiers, RESTRICT, RVALUE, VOLATILE,
};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::Parser;

impl Parser<'_> {
    pub(super) fn ty(&mut self) -> Result<NodeId> {
        let code = self.peek();
        if let Some(name) = builtin(code) {
            self.pos += 1;
            return Ok(self.add(Node::Builtin(code, name)));
        }
        self.descend(Self::compound_type)
    }

    /// A type with no one-letter code. Unless it is built in or a bare substitution, later ones can refer to it.
    fn compound_type(&mut self) -> Result<NodeId> {
        let id = match self.peek_pair() {
            [b'N' | b'Z' | b'0'..=b'9', _] | [b'S', b't'] => self.plain_name()?,
            [b'S', _] => {
                self.pos += 1;
                let id = self.substitution(false)?;
                if self.peek() != b'I' {
                    return Ok(id);
                }
                self.with_template_args(id)?
            }
            [b'T', _] => {
                let param = self.template_param()?;
                if self.peek() == b'I' && !self.in_conversion {
                    self.remember(param);
                    self.with_template_args(param)?
                } else {
                    param
                }
            }
            [b'r' | b'V' | b'K' | b'F', _] | [b'D', b'o'] => self.qualified_or_function_type()?,
            [b'D', code] => {
                self.pos += 2;
                if let Some(builtin) = extended_builtin(code) {
                    return Ok(self.add(builtin));
                }
                let node = self.extended_type(code)?;
                self.add(node)
            }
            _ => {
                let node = self.derived_type()?;
                self.add(node)
            }
        };
        Ok(self.remember(id))
    }

    /// A pointer, a reference, an array or the like.
    fn derived_type(&mut self) -> Result<Node> {
        Ok(match self.next() {
            b'P' => Node::Pointer(self.ty()?),
            b'R' => Node::Reference {
                to: self.ty()?,
                rvalue: false,
            },
            b'O' => Node::Reference {
                to: self.ty()?,
                rvalue: true,
            },
            b'C' => Node::Suffixed(self.ty()?, " _Complex"),
            b'G' => Node::Suffixed(self.ty()?, " _Imaginary"),
            b'M' => Node::MemberPointer {
                class: self.ty()?,
                member: self.ty()?,
            },
            b'u' => Node::Prefixed("", self.source_name()?),
            b'A' => {
                let len = match self.peek() {
                    b'_' => None,
                    b'0'..=b'9' => Some(self.dimension()),
                    _ => Some(self.expression()?),
                };
                self.expect(b'_')?;
                Node::Array {
                    element: self.ty()?,
                    len,
                }
            }
            _ => return Err(Unsupported),
        })
    }

    /// What follows `D` and `code`.
    fn extended_type(&mut self, code: u8) -> Result<Node> {
        Ok(match code {
            b'p' => Node::Expansion(self.ty()?),
            b't' | b'T' => {
                let operand = self.expression()?;
                self.expect(b'E')?;
                Node::Keyword("decltype", operand)
            }
            b'v' if matches!(self.peek(), b'1'..=b'9') => {
                let len = self.dimension();
                self.expect(b'_')?;
                Node::Vector {
                    element: self.ty()?,
                    len,
                }
            }
            _ => return Err(Unsupported),
        })
    }

    fn dimension(&mut self) -> NodeId {
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        self.add(Node::Ident(digits))
    }

    fn qualified_or_function_type(&mut self) -> Result<NodeId> {
        let mut qualifiers = self.cv_qualifiers();
        if self.eat_pair(b"Do") {
            qualifiers |= NOEXCEPT;
        }
        if !self.eat(b'F') {
            // Qualifiers out of order would be counted as two substitutions.
            let is_split = matches!(self.peek_pair(), [b'r' | b'V' | b'K', _] | [b'D', b'o']);
            if is_split || qualifiers & NOEXCEPT != 0 {
                return Err(Unsupported);
            }
            let inner = self.ty()?;
            return Ok(self.add(Node::Qualified(inner, qualifiers)));
        }
        // `extern "C"` is not shown.
        self.eat(b'Y');
        let ret = Some(self.ty()?);
        let params = self.parameters()?;
        qualifiers |= self.ref_qualifier();
        self.expect(b'E')?;
        Ok(self.add(Node::Function {
            ret,
            params,
            qualifiers,
        }))
    }

    pub(super) fn cv_qualifiers(&mut self) -> Qualifiers {
        let mut qualifiers = 0;
        for (code, qualifier) in [(b'r', RESTRICT), (b'V', VOLATILE), (b'K', CONST)] {
            if self.eat(code) {
                qualifiers |= qualifier;
            }
        }
        qualifiers
    }

    /// The `&` or `&&` after a member function's parameters, if there is one.
    pub(super) fn ref_qualifier(&mut self) -> Qualifiers {
        if self.eat(b'R') {
            LVALUE
        } else if self.eat(b'O') {
            RVALUE
        } else {
            0
        }
    }

    /// Parameters end with the name, at a clone suffix, or at an `E`, which may follow a ref-qualifier.
    fn is_after_parameters(&self) -> bool {
        matches!(self.peek_pair(), [0 | b'E' | b'.', _] | [b'R' | b'O', b'E'])
    }

    /// The parameter types of a function, up to but not including what ends them. A lone `void` means none.
    pub(super) fn parameters(&mut self) -> Result<NodeList> {
        let params = self.list(|parser| parser.is_after_parameters(), Self::ty)?;
        match *self.tree.items(params) {
            [] => Err(Unsupported),
            [only] if matches!(self.tree[only], Node::Builtin(b'v', _)) => Ok(NodeList::default()),
            _ => Ok(params),
        }
    }

    pub(super) fn template_param(&mut self) -> Result<NodeId> {
        self.expect(b'T')?;
        let index = self.index()?;
        Ok(self.add(Node::TemplateParam(index)))
    }

    /// `name` with the template arguments that follow it, if any do.
    pub(super) fn with_template_args(&mut self, name: NodeId) -> Result<NodeId> {
        if !self.eat(b'I') {
            return Ok(name);
        }
        let args = self.template_args()?;
        Ok(self.add(Node::Template(name, args)))
    }

    fn template_args(&mut self) -> Result<NodeList> {
        let last_name = self.last_name;
        let in_conversion = std::mem::take(&mut self.in_conversion);
        let args = self.list(|parser| parser.eat(b'E'), Self::template_arg)?;
        self.in_conversion = in_conversion;
        self.last_name = last_name;
        Ok(args)
    }

    fn template_arg(&mut self) -> Result<NodeId> {
        match self.peek() {
            b'L' => self.expression(),
            b'X' => {
                self.pos += 1;
                let expression = self.expression()?;
                self.expect(b'E')?;
                Ok(expression)
            }
            // Older GCC opens a pack with `I`.
            b'J' | b'I' => {
                self.pos += 1;
                let args = self.descend(Self::template_args)?;
                Ok(self.add(Node::Pack(args)))
            }
            // Clang 18 and later may declare a non-type parameter before its argument.
            b'T' if self.peek_at(1) == b'n' => {
                self.pos += 2;
                self.ty()?;
                self.descend(Self::template_arg)
            }
            _ => self.ty(),
        }
    }
}

fn builtin(code: u8) -> Option<&'static str> {
    Some(match code {
        b'v' => "void",
        b'w' => "wchar_t",
        b'b' => "bool",
        b'c' => "char",
        b'a' => "signed char",
        b'h' => "unsigned char",
        b's' => "short",
        b't' => "unsigned short",
        b'i' => "int",
        b'j' => "unsigned int",
        b'l' => "long",
        b'm' => "unsigned long",
        b'x' => "long long",
        b'y' => "unsigned long long",
        b'n' => "__int128",
        b'o' => "unsigned __int128",
        b'f' => "float",
        b'd' => "double",
        b'e' => "long double",
        b'g' => "__float128",
        b'z' => "...",
        _ => return None,
    })
}

/// The built-in type written as `D` and `code`.
fn extended_builtin(code: u8) -> Option<Node> {
    let name = match code {
        b'a' => return Some(Node::Fixed("auto")),
        b'c' => return Some(Node::Fixed("decltype(auto)")),
        b'n' => "decltype(nullptr)",
        b'u' => "char8_t",
        b's' => "char16_t",
        b'i' => "char32_t",
        b'f' => "decimal32",
        b'd' => "decimal64",
        b'e' => "decimal128",
        // Literals of this type are shown like those of `float`.
        b'h' => return Some(Node::Builtin(b'f', "half")),
        _ => return None,
    };
    Some(Node::Builtin(0, name))
}
