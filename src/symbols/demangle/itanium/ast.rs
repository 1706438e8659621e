//! The parsed form of a name: nodes in an arena, shared wherever the name uses a substitution.

use super::operators::Operator;

/// A node's index in its [`Tree`].
pub(super) type NodeId = u32;

/// A range of the mangled name.
#[derive(Clone, Copy)]
pub(super) struct InputRange {
    pub start: u32,
    pub end: u32,
}

/// A sequence of nodes, read with [`Tree::items`].
#[derive(Clone, Copy, Default)]
pub(super) struct NodeList {
    start: u32,
    end: u32,
}

/// A set of qualifiers on a type or a function.
pub(super) type Qualifiers = u8;
pub(super) const CONST: Qualifiers = 1;
pub(super) const VOLATILE: Qualifiers = 2;
pub(super) const RESTRICT: Qualifiers = 4;
pub(super) const LVALUE: Qualifiers = 8;
pub(super) const RVALUE: Qualifiers = 16;
pub(super) const NOEXCEPT: Qualifiers = 32;

#[derive(Clone, Copy)]
pub(super) enum Node {
    // Names.
    Ident(InputRange),
    /// A name with a fixed spelling, such as `std::string`.
    Fixed(&'static str),
    Scoped(NodeId, NodeId),
    /// An entity inside a function.
    Local(NodeId, NodeId),
    /// An entity inside the numbered default argument.
    DefaultArg(u32, NodeId),
    Template(NodeId, NodeList),
    AbiTag(NodeId, NodeId),
    Constructor(NodeId),
    Destructor(NodeId),
    Operator(&'static Operator),
    Conversion(NodeId),
    Lambda {
        params: NodeList,
        number: u32,
    },
    Unnamed(u32),
    /// A member function's name and qualifiers, without a signature.
    Method(NodeId, Qualifiers),
    /// A function's name and its [`Node::Function`] type.
    Encoding(NodeId, NodeId),
    /// Fixed text and what it introduces, such as `vtable for X`.
    Prefixed(&'static str, NodeId),
    ConstructionVtable {
        base: NodeId,
        derived: NodeId,
    },

    // Types.
    /// The type's one-letter code (0 when it has a longer one) and spelling.
    Builtin(u8, &'static str),
    Pointer(NodeId),
    Reference {
        to: NodeId,
        rvalue: bool,
    },
    Qualified(NodeId, Qualifiers),
    /// `_Complex` or `_Imaginary`.
    Suffixed(NodeId, &'static str),
    Function {
        ret: Option<NodeId>,
        params: NodeList,
        qualifiers: Qualifiers,
    },
    Array {
        element: NodeId,
        len: Option<NodeId>,
    },
    Vector {
        element: NodeId,
        len: NodeId,
    },
    MemberPointer {
        class: NodeId,
        member: NodeId,
    },
    /// Resolved when printed: the arguments may come later, and depend on where it is reused.
    TemplateParam(u32),
    Pack(NodeList),
    Expansion(NodeId),

    // Expressions.
    /// `keyword (operand)`.
    Keyword(&'static str, NodeId),
    Literal {
        ty: NodeId,
        negative: bool,
        digits: InputRange,
    },
    FunctionParam(u32),
    Global(NodeId),
    Unary(&'static Operator, NodeId),
    Postfix(&'static Operator, NodeId),
    Binary(&'static Operator, NodeId, NodeId),
    Conditional(NodeId, NodeId, NodeId),
    Call(NodeId, NodeList),
    Cast(NodeId, NodeId),
    NamedCast(&'static str, NodeId, NodeId),
    /// The operands of a functional cast or of `new`.
    Operands(NodeList),
    Braced(Option<NodeId>, NodeList),
    PackSize(NodeId),
    /// The placement and initializer are [`Node::Operands`].
    New {
        placement: Option<NodeId>,
        ty: NodeId,
        init: Option<NodeId>,
    },
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    items: Vec<NodeId>,
}

impl Tree {
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.items.clear();
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        (self.nodes.len() - 1) as NodeId
    }

    pub fn add_list(&mut self, items: &[NodeId]) -> NodeList {
        let start = self.items.len() as u32;
        self.items.extend_from_slice(items);
        NodeList {
            start,
            end: self.items.len() as u32,
        }
    }

    pub fn items(&self, list: NodeList) -> &[NodeId] {
        &self.items[list.start as usize..list.end as usize]
    }

    /// The template and its arguments, when the function called `name` is an instance of one.
    pub fn as_template(&self, mut name: NodeId) -> Option<(NodeId, NodeList)> {
        loop {
            match self[name] {
                Node::Local(_, entity) | Node::DefaultArg(_, entity) => name = entity,
                Node::Template(template, args) => return Some((template, args)),
                _ => return None,
            }
        }
    }

    /// The last component of a possibly scoped name.
    pub fn unscoped(&self, name: NodeId) -> &Node {
        match self[name] {
            Node::Scoped(_, last) => &self[last],
            _ => &self[name],
        }
    }
}

impl std::ops::Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}
