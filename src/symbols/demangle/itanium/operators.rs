//! The `<operator-name>` table.

pub(super) struct Operator {
    pub symbol: &'static str,
    pub arity: Arity,
}

/// How an operator takes its operands in an expression.
#[derive(Clone, Copy)]
pub(super) enum Arity {
    Unary,
    Binary,
    /// It has a syntax of its own there, as `new` and a call do.
    Special,
}

const fn unary(symbol: &'static str) -> Operator {
    Operator {
        symbol,
        arity: Arity::Unary,
    }
}

const fn binary(symbol: &'static str) -> Operator {
    Operator {
        symbol,
        arity: Arity::Binary,
    }
}

const fn special(symbol: &'static str) -> Operator {
    Operator {
        symbol,
        arity: Arity::Special,
    }
}

pub(super) const SIZEOF: Operator = unary("sizeof ");
pub(super) const ALIGNOF: Operator = unary("alignof ");

/// The operator that is mangled as `code`. Each is a constant, so that a node of the tree only needs to point at it.
pub(super) fn lookup(code: [u8; 2]) -> Option<&'static Operator> {
    Some(match &code {
        b"nw" => const { &special("new") },
        b"na" => const { &special("new[]") },
        b"dl" => const { &special("delete") },
        b"da" => const { &special("delete[]") },
        b"aw" => const { &special("co_await") },
        b"cl" => const { &special("()") },
        b"ps" => const { &unary("+") },
        b"ng" => const { &unary("-") },
        b"ad" => const { &unary("&") },
        b"de" => const { &unary("*") },
        b"co" => const { &unary("~") },
        b"nt" => const { &unary("!") },
        b"pp" => const { &unary("++") },
        b"mm" => const { &unary("--") },
        b"pl" => const { &binary("+") },
        b"mi" => const { &binary("-") },
        b"ml" => const { &binary("*") },
        b"dv" => const { &binary("/") },
        b"rm" => const { &binary("%") },
        b"an" => const { &binary("&") },
        b"or" => const { &binary("|") },
        b"eo" => const { &binary("^") },
        b"aS" => const { &binary("=") },
        b"pL" => const { &binary("+=") },
        b"mI" => const { &binary("-=") },
        b"mL" => const { &binary("*=") },
        b"dV" => const { &binary("/=") },
        b"rM" => const { &binary("%=") },
        b"aN" => const { &binary("&=") },
        b"oR" => const { &binary("|=") },
        b"eO" => const { &binary("^=") },
        b"ls" => const { &binary("<<") },
        b"rs" => const { &binary(">>") },
        b"lS" => const { &binary("<<=") },
        b"rS" => const { &binary(">>=") },
        b"eq" => const { &binary("==") },
        b"ne" => const { &binary("!=") },
        b"lt" => const { &binary("<") },
        b"gt" => const { &binary(">") },
        b"le" => const { &binary("<=") },
        b"ge" => const { &binary(">=") },
        b"ss" => const { &binary("<=>") },
        b"aa" => const { &binary("&&") },
        b"oo" => const { &binary("||") },
        b"cm" => const { &binary(",") },
        b"pm" => const { &binary("->*") },
        b"pt" => const { &binary("->") },
        b"dt" => const { &binary(".") },
        b"ds" => const { &binary(".*") },
        b"ix" => const { &binary("[]") },
        _ => return None,
    })
}
