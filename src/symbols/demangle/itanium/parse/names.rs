//! Encodings, names and substitutions.

use super::super::ast::{InputRange, Node, NodeId, Qualifiers};
use super::super::error::Declined::Unsupported;
use super::super::error::Result;
use super::super::operators;
use super::Parser;

/// Where an encoding stands, which decides how much of its signature is shown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    Top,
    /// The target of a thunk, or a template argument.
    Inner,
    /// The function around a local entity.
    Enclosing,
}

impl Parser<'_> {
    pub(super) fn mangled_name(&mut self, full: bool) -> Result<NodeId> {
        if !self.eat_pair(b"_Z") {
            return Err(Unsupported);
        }
        if full || matches!(self.peek(), b'T' | b'G') {
            return self.encoding(Position::Top);
        }
        let (name, qualifiers) = self.name()?;
        // c++filt drops the qualifiers along with the parameters, except in a default argument.
        Ok(match self.tree[name] {
            Node::Local(_, entity) if matches!(self.tree[entity], Node::DefaultArg(..)) => {
                self.method(name, qualifiers)
            }
            _ => name,
        })
    }

    /// A function with its signature, a variable, or a special name.
    pub(super) fn encoding(&mut self, position: Position) -> Result<NodeId> {
        if matches!(self.peek(), b'T' | b'G') {
            return self.descend(Self::special_name);
        }
        let (name, qualifiers) = self.name()?;
        if matches!(self.peek(), 0 | b'E') {
            return Ok(self.method(name, qualifiers));
        }
        let shows_return_type = match position {
            Position::Top => true,
            Position::Inner => !matches!(self.tree[name], Node::Local(..)),
            Position::Enclosing => false,
        };
        let mut ret = None;
        if self.has_return_type(name) {
            let ty = self.ty()?;
            if shows_return_type {
                ret = Some(ty);
            }
        }
        let params = self.parameters()?;
        let function = self.add(Node::Function {
            ret,
            params,
            qualifiers,
        });
        Ok(self.add(Node::Encoding(name, function)))
    }

    fn method(&mut self, name: NodeId, qualifiers: Qualifiers) -> NodeId {
        if qualifiers == 0 {
            name
        } else {
            self.add(Node::Method(name, qualifiers))
        }
    }

    /// Only a template's signature starts with its return type, if it is a kind of function that has one.
    fn has_return_type(&self, name: NodeId) -> bool {
        let Some((template, _)) = self.tree.as_template(name) else {
            return false;
        };
        !matches!(
            self.tree.unscoped(template),
            Node::Constructor(_) | Node::Destructor(_) | Node::Conversion(_)
        )
    }

    /// Something that the compiler makes for a type or another name, such as a vtable or a thunk.
    fn special_name(&mut self) -> Result<NodeId> {
        let (text, target) = match &[self.next(), self.next()] {
            b"TV" => ("vtable for ", self.ty()?),
            b"TT" => ("VTT for ", self.ty()?),
            b"TI" => ("typeinfo for ", self.ty()?),
            b"TS" => ("typeinfo name for ", self.ty()?),
            b"TH" => ("TLS init function for ", self.plain_name()?),
            b"TW" => ("TLS wrapper function for ", self.plain_name()?),
            b"GV" => ("guard variable for ", self.plain_name()?),
            b"GT" if self.eat(b't') => ("transaction clone for ", self.encoding(Position::Inner)?),
            b"Th" => {
                self.call_offset(b'h')?;
                ("non-virtual thunk to ", self.encoding(Position::Inner)?)
            }
            b"Tv" => {
                self.call_offset(b'v')?;
                ("virtual thunk to ", self.encoding(Position::Inner)?)
            }
            b"Tc" => {
                for _ in 0..2 {
                    let kind = self.next();
                    self.call_offset(kind)?;
                }
                (
                    "covariant return thunk to ",
                    self.encoding(Position::Inner)?,
                )
            }
            b"TC" => {
                let derived = self.ty()?;
                self.number()?;
                self.expect(b'_')?;
                let base = self.ty()?;
                return Ok(self.add(Node::ConstructionVtable { base, derived }));
            }
            _ => return Err(Unsupported),
        };
        Ok(self.add(Node::Prefixed(text, target)))
    }

    /// Skips the offsets by which a thunk adjusts `this`, which are not shown.
    fn call_offset(&mut self, kind: u8) -> Result<()> {
        let offsets = match kind {
            b'h' => 1,
            b'v' => 2,
            _ => return Err(Unsupported),
        };
        for _ in 0..offsets {
            self.eat(b'n');
            self.number()?;
            self.expect(b'_')?;
        }
        Ok(())
    }

    /// A name that is not a member function's.
    pub(super) fn plain_name(&mut self) -> Result<NodeId> {
        match self.name()? {
            (name, 0) => Ok(name),
            _ => Err(Unsupported),
        }
    }

    /// A name, and the qualifiers it has as a member function.
    fn name(&mut self) -> Result<(NodeId, Qualifiers)> {
        if self.eat(b'N') {
            return self.nested_name();
        }
        if self.eat(b'Z') {
            return self.descend(Self::local_name);
        }
        let name = if self.eat_pair(b"St") {
            let std = self.add(Node::Fixed("std"));
            let name = self.unqualified_name()?;
            self.add(Node::Scoped(std, name))
        } else if self.eat(b'S') {
            let name = self.substitution(false)?;
            return Ok((self.with_template_args(name)?, 0));
        } else if self.peek() == b'U' {
            // Closures and unnamed types are not templates.
            return Ok((self.unqualified_name()?, 0));
        } else {
            self.unqualified_name()?
        };
        if self.peek() == b'I' {
            self.remember(name);
        }
        Ok((self.with_template_args(name)?, 0))
    }

    /// What follows `N`: qualifiers, then components up to an `E`. Each prefix becomes a substitution.
    fn nested_name(&mut self) -> Result<(NodeId, Qualifiers)> {
        let qualifiers = self.cv_qualifiers() | self.ref_qualifier();
        let is_substitution = self.eat(b'S');
        let mut name = match self.peek() {
            _ if is_substitution => self.substitution(true)?,
            b'T' => self.template_param()?,
            b'D' if matches!(self.peek_at(1), b't' | b'T') => self.ty()?,
            _ => self.unqualified_name()?,
        };
        if is_substitution {
            if matches!(self.tree[name], Node::Qualified(..)) {
                return Err(Unsupported);
            }
            name = self.extend_prefix(name)?;
        }
        while !self.eat(b'E') {
            self.remember(name);
            // `M` only says that the prefix is a variable whose initializer holds the rest.
            self.eat(b'M');
            name = self.extend_prefix(name)?;
        }
        Ok((name, qualifiers))
    }

    /// Adds template arguments or one more component to `prefix`.
    pub(super) fn extend_prefix(&mut self, prefix: NodeId) -> Result<NodeId> {
        if self.peek() == b'I' {
            return self.with_template_args(prefix);
        }
        let name = self.unqualified_name()?;
        Ok(self.add(Node::Scoped(prefix, name)))
    }

    /// An entity inside a function, such as a static variable or a lambda.
    fn local_name(&mut self) -> Result<(NodeId, Qualifiers)> {
        let function = self.encoding(Position::Enclosing)?;
        self.expect(b'E')?;
        let default_arg = if self.eat(b'd') {
            Some(self.index()? + 1)
        } else {
            None
        };
        let (mut entity, qualifiers) = match self.peek() {
            b's' if default_arg.is_none() => {
                self.pos += 1;
                (self.add(Node::Fixed("string literal")), 0)
            }
            b'Z' => (self.plain_name()?, 0),
            _ => self.name()?,
        };
        if !matches!(self.tree[entity], Node::Lambda { .. } | Node::Unnamed(_)) {
            self.discriminator()?;
        }
        if let Some(number) = default_arg {
            // c++filt takes the return type of a template here for a parameter.
            if self.tree.as_template(entity).is_some() {
                return Err(Unsupported);
            }
            entity = self.add(Node::DefaultArg(number, entity));
        }
        Ok((self.add(Node::Local(function, entity)), qualifiers))
    }

    /// Skips the number that tells apart local entities of one name, which is not shown.
    fn discriminator(&mut self) -> Result<()> {
        if self.eat(b'_') {
            let is_long = self.eat(b'_');
            if self.number()? >= 10 && is_long {
                self.expect(b'_')?;
            }
        }
        Ok(())
    }

    pub(super) fn unqualified_name(&mut self) -> Result<NodeId> {
        let name = match self.peek() {
            b'0'..=b'9' => self.source_name()?,
            b'a'..=b'z' => self.operator_name()?,
            _ => self.generated_name()?,
        };
        self.with_abi_tags(name)
    }

    /// An unqualified name that the compiler made up or marked.
    fn generated_name(&mut self) -> Result<NodeId> {
        if self.eat(b'L') {
            let name = self.source_name()?;
            self.discriminator()?;
            return Ok(name);
        }
        let node = match [self.next(), self.next()] {
            [b'C', b'1'..=b'5'] => Node::Constructor(self.last_name.ok_or(Unsupported)?),
            [b'C', b'I'] if matches!(self.next(), b'1'..=b'5') => {
                self.ty()?;
                Node::Constructor(self.last_name.ok_or(Unsupported)?)
            }
            [b'D', b'0'..=b'2' | b'4' | b'5'] => {
                Node::Destructor(self.last_name.ok_or(Unsupported)?)
            }
            [b'U', b'l'] => {
                let params = self.parameters()?;
                self.expect(b'E')?;
                Node::Lambda {
                    params,
                    number: self.index()? + 1,
                }
            }
            [b'U', b't'] => {
                let unnamed = Node::Unnamed(self.index()? + 1);
                let id = self.add(unnamed);
                // Not a candidate on its own in the ABI, but c++filt counts it.
                return Ok(self.remember(id));
            }
            _ => return Err(Unsupported),
        };
        Ok(self.add(node))
    }

    fn operator_name(&mut self) -> Result<NodeId> {
        let node = match &[self.next(), self.next()] {
            b"cv" => {
                let outer = std::mem::replace(&mut self.in_conversion, true);
                let ty = self.ty()?;
                self.in_conversion = outer;
                // Only an operator's own name, at the end of a nested name, is supported.
                if !matches!(self.peek(), b'E' | b'I' | b'B') {
                    return Err(Unsupported);
                }
                Node::Conversion(ty)
            }
            b"li" => Node::Prefixed("operator\"\" ", self.source_name()?),
            &code => Node::Operator(operators::lookup(code).ok_or(Unsupported)?),
        };
        Ok(self.add(node))
    }

    fn with_abi_tags(&mut self, mut name: NodeId) -> Result<NodeId> {
        while self.eat(b'B') {
            let last_name = self.last_name;
            let tag = self.source_name()?;
            self.last_name = last_name;
            name = self.add(Node::AbiTag(name, tag));
        }
        Ok(name)
    }

    /// An identifier after its length.
    pub(super) fn source_name(&mut self) -> Result<NodeId> {
        let len = self.number()? as usize;
        let start = self.pos;
        let end = start + len;
        let node = match self.input.get(start..end) {
            None | Some([]) => return Err(Unsupported),
            Some(text) if is_anonymous_namespace(text) => Node::Fixed("(anonymous namespace)"),
            Some(_) => Node::Ident(InputRange {
                start: start as u32,
                end: end as u32,
            }),
        };
        self.pos = end;
        let id = self.add(node);
        self.last_name = Some(id);
        Ok(id)
    }

    /// What follows the `S` of a substitution.
    pub(super) fn substitution(&mut self, in_prefix: bool) -> Result<NodeId> {
        if self.peek().is_ascii_lowercase() {
            return self.abbreviation(in_prefix);
        }
        let index = self.substitution_index()?;
        self.buffers
            .substitutions
            .get(index)
            .copied()
            .ok_or(Unsupported)
    }

    /// `_` is 0, `0_` is 1, and so on in base 36.
    fn substitution_index(&mut self) -> Result<usize> {
        if self.eat(b'_') {
            return Ok(0);
        }
        let mut number = 0;
        while !self.eat(b'_') {
            let digit = match self.next() {
                byte @ b'0'..=b'9' => byte - b'0',
                byte @ b'A'..=b'Z' => byte - b'A' + 10,
                _ => return Err(Unsupported),
            };
            number = number * 36 + usize::from(digit);
            // Checking after each digit also keeps the number from overflowing.
            if number >= self.buffers.substitutions.len() {
                return Err(Unsupported);
            }
        }
        Ok(number + 1)
    }

    /// One of the ABI's fixed substitutions, such as `Ss` for `std::string`.
    fn abbreviation(&mut self, in_prefix: bool) -> Result<NodeId> {
        let code = self.next();
        if code == b't' {
            return Ok(self.add(Node::Fixed("std")));
        }
        let (class, typedef, spelled_out) = match code {
            b'a' => ("allocator", "std::allocator", "std::allocator"),
            b'b' => ("basic_string", "std::basic_string", "std::basic_string"),
            b's' => (
                "basic_string",
                "std::string",
                "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            ),
            b'i' => (
                "basic_istream",
                "std::istream",
                "std::basic_istream<char, std::char_traits<char> >",
            ),
            b'o' => (
                "basic_ostream",
                "std::ostream",
                "std::basic_ostream<char, std::char_traits<char> >",
            ),
            b'd' => (
                "basic_iostream",
                "std::iostream",
                "std::basic_iostream<char, std::char_traits<char> >",
            ),
            _ => return Err(Unsupported),
        };
        self.last_name = Some(self.add(Node::Fixed(class)));
        // Constructors and destructors carry the class's name, so a typedef will not do.
        let is_structor = in_prefix && matches!(self.peek(), b'C' | b'D');
        let name = self.add(Node::Fixed(if is_structor { spelled_out } else { typedef }));
        if self.peek() != b'B' {
            return Ok(name);
        }
        let tagged = self.with_abi_tags(name)?;
        Ok(self.remember(tagged))
    }
}

fn is_anonymous_namespace(identifier: &[u8]) -> bool {
    matches!(
        identifier.strip_prefix(b"_GLOBAL_"),
        Some([b'_' | b'.' | b'$', b'N', ..])
    )
}
