//! The parsed form of a name: nodes in an arena, shared wherever the name uses a substitution.

use super::operators::Operator;

/// A node's index in its [`Tree`].
pub(super) type Id = u32;

/// A range of the mangled name.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: u32,
    pub end: u32,
}

/// A sequence of nodes, read with [`Tree::items`].
#[derive(Clone, Copy, Default)]
pub(super) struct List {
    start: u32,
    end: u32,
}

/// A set of qualifiers on a type or a function.
pub(super) type Quals = u8;
pub(super) const CONST: Quals = 1;
pub(super) const VOLATILE: Quals = 2;
pub(super) const RESTRICT: Quals = 4;
pub(super) const LVALUE: Quals = 8;
pub(super) const RVALUE: Quals = 16;
pub(super) const NOEXCEPT: Quals = 32;

#[derive(Clone, Copy)]
pub(super) enum Node {
    // Names.
    Ident(Span),
    /// A name with a fixed spelling, such as `std::string`.
    Fixed(&'static str),
    Scoped(Id, Id),
    /// An entity inside a function.
    Local(Id, Id),
    /// An entity inside the numbered default argument.
    DefaultArg(u32, Id),
    Template(Id, List),
    AbiTag(Id, Id),
    Constructor(Id),
    Destructor(Id),
    Operator(&'static Operator),
    Conversion(Id),
    Lambda {
        params: List,
        number: u32,
    },
    Unnamed(u32),
    /// A member function's name and qualifiers, without a signature.
    Method(Id, Quals),
    /// A function's name and its [`Node::Function`] type.
    Encoding(Id, Id),
    /// Fixed text and what it introduces, such as `vtable for X`.
    Prefixed(&'static str, Id),
    ConstructionVtable {
        base: Id,
        derived: Id,
    },

    // Types.
    /// The type's one-letter code (0 when it has a longer one) and spelling.
    Builtin(u8, &'static str),
    Pointer(Id),
    Reference {
        to: Id,
        rvalue: bool,
    },
    Qualified(Id, Quals),
    /// `_Complex` or `_Imaginary`.
    Suffixed(Id, &'static str),
    Function {
        ret: Option<Id>,
        params: List,
        quals: Quals,
    },
    Array {
        element: Id,
        len: Option<Id>,
    },
    Vector {
        element: Id,
        len: Id,
    },
    MemberPointer {
        class: Id,
        member: Id,
    },
    /// Resolved when printed: the arguments may come later, and depend on where it is reused.
    TemplateParam(u32),
    Pack(List),
    Expansion(Id),

    // Expressions.
    /// `keyword (operand)`.
    Keyword(&'static str, Id),
    Literal {
        ty: Id,
        negative: bool,
        digits: Span,
    },
    FunctionParam(u32),
    Global(Id),
    Unary(&'static Operator, Id),
    Postfix(&'static Operator, Id),
    Binary(&'static Operator, Id, Id),
    Conditional(Id, Id, Id),
    Call(Id, List),
    Cast(Id, Id),
    NamedCast(&'static str, Id, Id),
    /// The operands of a functional cast or of `new`.
    Operands(List),
    Braced(Option<Id>, List),
    PackSize(Id),
    /// The placement and initializer are [`Node::Operands`].
    New {
        placement: Option<Id>,
        ty: Id,
        init: Option<Id>,
    },
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    items: Vec<Id>,
}

impl Tree {
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.items.clear();
    }

    pub fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        (self.nodes.len() - 1) as Id
    }

    pub fn add_list(&mut self, items: &[Id]) -> List {
        let start = self.items.len() as u32;
        self.items.extend_from_slice(items);
        List { start, end: self.items.len() as u32 }
    }

    pub fn items(&self, list: List) -> &[Id] {
        &self.items[list.start as usize..list.end as usize]
    }

    /// The template and its arguments, when the function called `name` is an instance of one.
    pub fn as_template(&self, mut name: Id) -> Option<(Id, List)> {
        loop {
            match self[name] {
                Node::Local(_, entity) | Node::DefaultArg(_, entity) => name = entity,
                Node::Template(template, args) => return Some((template, args)),
                _ => return None,
            }
        }
    }

    /// The last component of a possibly scoped name.
    pub fn unscoped(&self, name: Id) -> &Node {
        match self[name] {
            Node::Scoped(_, last) => &self[last],
            _ => &self[name],
        }
    }
}

impl std::ops::Index<Id> for Tree {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id as usize]
    }
}
