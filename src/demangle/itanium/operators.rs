//! The `<operator-name>` table.

pub(super) struct Operator {
    pub symbol: &'static str,
    /// How many operands it takes in an expression; 0 when it has a syntax of its own there.
    pub arity: u8,
}

pub(super) const SIZEOF: Operator = Operator { symbol: "sizeof ", arity: 1 };
pub(super) const ALIGNOF: Operator = Operator { symbol: "alignof ", arity: 1 };

pub(super) fn lookup(code: [u8; 2]) -> Option<&'static Operator> {
    Some(match &code {
        b"nw" => &Operator { symbol: "new", arity: 0 },
        b"na" => &Operator { symbol: "new[]", arity: 0 },
        b"dl" => &Operator { symbol: "delete", arity: 0 },
        b"da" => &Operator { symbol: "delete[]", arity: 0 },
        b"aw" => &Operator { symbol: "co_await", arity: 0 },
        b"cl" => &Operator { symbol: "()", arity: 0 },
        b"ps" => &Operator { symbol: "+", arity: 1 },
        b"ng" => &Operator { symbol: "-", arity: 1 },
        b"ad" => &Operator { symbol: "&", arity: 1 },
        b"de" => &Operator { symbol: "*", arity: 1 },
        b"co" => &Operator { symbol: "~", arity: 1 },
        b"nt" => &Operator { symbol: "!", arity: 1 },
        b"pp" => &Operator { symbol: "++", arity: 1 },
        b"mm" => &Operator { symbol: "--", arity: 1 },
        b"pl" => &Operator { symbol: "+", arity: 2 },
        b"mi" => &Operator { symbol: "-", arity: 2 },
        b"ml" => &Operator { symbol: "*", arity: 2 },
        b"dv" => &Operator { symbol: "/", arity: 2 },
        b"rm" => &Operator { symbol: "%", arity: 2 },
        b"an" => &Operator { symbol: "&", arity: 2 },
        b"or" => &Operator { symbol: "|", arity: 2 },
        b"eo" => &Operator { symbol: "^", arity: 2 },
        b"aS" => &Operator { symbol: "=", arity: 2 },
        b"pL" => &Operator { symbol: "+=", arity: 2 },
        b"mI" => &Operator { symbol: "-=", arity: 2 },
        b"mL" => &Operator { symbol: "*=", arity: 2 },
        b"dV" => &Operator { symbol: "/=", arity: 2 },
        b"rM" => &Operator { symbol: "%=", arity: 2 },
        b"aN" => &Operator { symbol: "&=", arity: 2 },
        b"oR" => &Operator { symbol: "|=", arity: 2 },
        b"eO" => &Operator { symbol: "^=", arity: 2 },
        b"ls" => &Operator { symbol: "<<", arity: 2 },
        b"rs" => &Operator { symbol: ">>", arity: 2 },
        b"lS" => &Operator { symbol: "<<=", arity: 2 },
        b"rS" => &Operator { symbol: ">>=", arity: 2 },
        b"eq" => &Operator { symbol: "==", arity: 2 },
        b"ne" => &Operator { symbol: "!=", arity: 2 },
        b"lt" => &Operator { symbol: "<", arity: 2 },
        b"gt" => &Operator { symbol: ">", arity: 2 },
        b"le" => &Operator { symbol: "<=", arity: 2 },
        b"ge" => &Operator { symbol: ">=", arity: 2 },
        b"ss" => &Operator { symbol: "<=>", arity: 2 },
        b"aa" => &Operator { symbol: "&&", arity: 2 },
        b"oo" => &Operator { symbol: "||", arity: 2 },
        b"cm" => &Operator { symbol: ",", arity: 2 },
        b"pm" => &Operator { symbol: "->*", arity: 2 },
        b"pt" => &Operator { symbol: "->", arity: 2 },
        b"dt" => &Operator { symbol: ".", arity: 2 },
        b"ds" => &Operator { symbol: ".*", arity: 2 },
        b"ix" => &Operator { symbol: "[]", arity: 2 },
        _ => return None,
    })
}
