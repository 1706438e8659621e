//! Names with their expected short and full forms. Those for C++ are GNU c++filt 2.40's.

use super::super::Demangle;
use super::{fast, show};

/// A mangled name, its short form and its full form.
type Case = (&'static str, &'static str, &'static str);

#[track_caller]
fn check(cases: &[Case]) {
    for &(name, short, full) in cases {
        assert_eq!(show(name, Demangle::Short), short, "{name}");
        assert_eq!(show(name, Demangle::Full), full, "{name}");
        assert_eq!(show(name, Demangle::None), name);
    }
}

/// Also makes sure that the fallback is not what gets these right.
#[track_caller]
fn check_fast(cases: &[Case]) {
    check(cases);
    for (name, ..) in cases {
        assert!(
            fast(name, false).is_ok() && fast(name, true).is_ok(),
            "{name}"
        );
    }
}

#[test]
fn clone_suffixes() {
    check_fast(&[
        ("_Z1fv.cold", "f", "f() [clone .cold]"),
        (
            "_Z1fv.isra.0.cold",
            "f",
            "f() [clone .isra.0] [clone .cold]",
        ),
        (
            "_ZN1a1fEi.__uniq.123.llvm.4",
            "a::f",
            "a::f(int) [clone .__uniq.123] [clone .llvm.4]",
        ),
    ]);
}

#[test]
fn special_names() {
    check_fast(&[
        (
            "_ZThn8_N1a1fIiEEvi",
            "non-virtual thunk to void a::f<int>(int)",
            "non-virtual thunk to void a::f<int>(int)",
        ),
        (
            "_ZTv0_n24_N1aD1Ev.cold",
            "virtual thunk to a::~a()",
            "virtual thunk to a::~a() [clone .cold]",
        ),
        (
            "_ZTch0_h8_N1a1fEv",
            "covariant return thunk to a::f()",
            "covariant return thunk to a::f()",
        ),
        ("_ZTV1a", "vtable for a", "vtable for a"),
        (
            "_ZTC1a0_1b",
            "construction vtable for b-in-a",
            "construction vtable for b-in-a",
        ),
        (
            "_ZGVZ1fvE1x",
            "guard variable for f()::x",
            "guard variable for f()::x",
        ),
        (
            "_ZTW1x",
            "TLS wrapper function for x",
            "TLS wrapper function for x",
        ),
    ]);
}

#[test]
fn local_entities_and_lambdas() {
    check_fast(&[
        ("_ZZ1fIiEvT_E1x_0", "f<int>(int)::x", "f<int>(int)::x"),
        (
            "_ZZN1a1fEvENKUliE0_clEi",
            "a::f()::{lambda(int)#2}::operator()",
            "a::f()::{lambda(int)#2}::operator()(int) const",
        ),
        (
            "_ZZ1fvENKUlT_E_clIiEEDaS_",
            "f()::{lambda(auto:1)#1}::operator()<int>",
            "auto f()::{lambda(auto:1)#1}::operator()<int>(int) const",
        ),
        (
            "_ZZ1fvEd_NKUlvE_clEv",
            "f()::{default arg#1}::{lambda()#1}::operator() const",
            "f()::{default arg#1}::{lambda()#1}::operator()() const",
        ),
        ("_ZZ1fvEs", "f()::string literal", "f()::string literal"),
        (
            "_ZN1a1xMUlvE_clEv",
            "a::x::{lambda()#1}::operator()",
            "a::x::{lambda()#1}::operator()()",
        ),
        (
            "_ZN1aUt_C1Ev",
            "a::{unnamed type#1}::a",
            "a::{unnamed type#1}::a()",
        ),
    ]);
}

#[test]
fn names_and_operators() {
    check_fast(&[
        (
            "_ZNKR1a1fB5cxx11Ev",
            "a::f[abi:cxx11]",
            "a::f[abi:cxx11]() const &",
        ),
        (
            "_ZN12_GLOBAL__N_1L1fEv",
            "(anonymous namespace)::f",
            "(anonymous namespace)::f()",
        ),
        ("_ZN1aB1xC1Ev", "a[abi:x]::a", "a[abi:x]::a()"),
        ("_ZN1aCI21bEi", "a::b", "a::b(int)"),
        (
            "_ZN1acvT_IiEEv",
            "a::operator int<int>",
            "a::operator int<int>()",
        ),
        (
            "_ZN1altIiEEvv",
            "a::operator< <int>",
            "void a::operator< <int>()",
        ),
        ("_Znam", "operator new[]", "operator new[](unsigned long)"),
        (
            "_Zli2_xPKc",
            "operator\"\" _x",
            "operator\"\" _x(char const*)",
        ),
    ]);
}

#[test]
fn std_abbreviations() {
    check_fast(&[
        ("_ZNSs4sizeEv", "std::string::size", "std::string::size()"),
        (
            "_ZNSdD0Ev",
            "std::basic_iostream<char, std::char_traits<char> >::~basic_iostream",
            "std::basic_iostream<char, std::char_traits<char> >::~basic_iostream()",
        ),
        (
            "_ZNSaIcEC1Ev",
            "std::allocator<char>::allocator",
            "std::allocator<char>::allocator()",
        ),
        (
            "_ZStlsRSoSs",
            "std::operator<<",
            "std::operator<<(std::ostream&, std::string)",
        ),
    ]);
}

#[test]
fn declarators() {
    check_fast(&[
        ("_Z1fIiEPFvvEv", "f<int>", "void (*f<int>())()"),
        ("_Z1fIiERA3_iv", "f<int>", "int (&f<int>()) [3]"),
        (
            "_Z1fPA3_A4_iM1aKFvvREM1ai",
            "f",
            "f(int (*) [3][4], void (a::*)() const &, int a::*)",
        ),
        (
            "_Z1fPDoFvvEPKPFvvE",
            "f",
            "f(void (*)() noexcept, void (* const*)())",
        ),
        (
            "_Z1fIA3_cEvRKT_",
            "f<char [3]>",
            "void f<char [3]>(char const (&) [3])",
        ),
        (
            "_Z1fIKiEvRKT_",
            "f<int const>",
            "void f<int const>(int const&)",
        ),
        ("_Z1fIRiEvOT_", "f<int&>", "void f<int&>(int&)"),
        (
            "_Z1fDv4_fCdPrVKi",
            "f",
            "f(float __vector(4), double _Complex, int const volatile restrict*)",
        ),
    ]);
}

#[test]
fn packs() {
    check_fast(&[
        (
            "_Z1fIJicEEvDpRKT_",
            "f<int, char>",
            "void f<int, char>(int const&, char const&)",
        ),
        ("_Z1fIiJEEviDpT0_", "f<int>", "void f<int>(int)"),
        ("_Z1fIJEiEvv", "f<, int>", "void f<, int>()"),
        ("_Z1fI1aIiEJEEvv", "f<a<int>>", "void f<a<int>>()"),
        ("_Z1fI1aIiEEvv", "f<a<int> >", "void f<a<int> >()"),
    ]);
}

#[test]
fn expressions() {
    check_fast(&[
        (
            "_Z1fILb1ELj1ELln1ELc65EL1a1EEvv",
            "f<true, 1u, -1l, (char)65, (a)1>",
            "void f<true, 1u, -1l, (char)65, (a)1>()",
        ),
        (
            "_Z1fIXadL_ZN1a1gEvEEXadL_Z1gvEEEvv",
            "f<&a::g, &(g())>",
            "void f<&a::g, &(g())>()",
        ),
        (
            "_Z1fIiEDTgtcl1gfp_ELi1EET_",
            "f<int>",
            "decltype (((g({parm#1}))>(1))) f<int>(int)",
        ),
        (
            "_Z1fIiEDTntsr1aE1bEv",
            "f<int>",
            "decltype (!a::b) f<int>()",
        ),
        ("_Z1fIiEDTntsr1a1bEv", "f<int>", "decltype (!a::b) f<int>()"),
        (
            "_Z1fIiEDTgsnw1p_T_piLi1EEEv",
            "f<int>",
            "decltype (::new (p) int(1)) f<int>()",
        ),
    ]);
}

/// c++filt 2.40 predates this mangling and leaves it alone.
#[test]
fn declared_template_parameters() {
    check_fast(&[("_Z1fIiTnT_Li1EEvv", "f<int, 1>", "void f<int, 1>()")]);
}

#[test]
fn cpp_that_looks_like_rust() {
    check_fast(&[
        ("_ZN3foo3barE", "foo::bar", "foo::bar"),
        ("_ZN7a$LT$b$4c..dE", "a$LT$b$::c..d", "a$LT$b$::c..d"),
        (
            "_ZN3foo3bar17h0123456789abcdefEv",
            "foo::bar::h0123456789abcdef",
            "foo::bar::h0123456789abcdef()",
        ),
        (
            "_ZN3foo20x17h0123456789abcdefE",
            "foo::x17h0123456789abcdef",
            "foo::x17h0123456789abcdef",
        ),
    ]);
}

#[test]
fn rust_legacy() {
    check(&[
        (
            "_ZN3foo3bar17h0123456789abcdefE",
            "foo::bar",
            "foo::bar::h0123456789abcdef",
        ),
        (
            "_ZN3foo3bar17h0123456789abcdefE.llvm.123",
            "foo::bar",
            "foo::bar::h0123456789abcdef",
        ),
        (
            "_ZN3foo3bar17h0123456789abcdefE.cold",
            "foo::bar.cold",
            "foo::bar::h0123456789abcdef.cold",
        ),
        (
            "_ZN13a$LT$b..c$GT$1f17h0123456789abcdefE",
            "a<b::c>::f",
            "a<b::c>::f::h0123456789abcdef",
        ),
    ]);
}

#[test]
fn rust_v0() {
    check(&[
        ("_RNvCs1234_3foo3bar", "foo::bar", "foo[3c1c0]::bar"),
        (
            "_RINvCs1234_3foo3barlE.llvm.9",
            "foo::bar::<i32>",
            "foo[3c1c0]::bar::<i32>",
        ),
    ]);
}

#[test]
fn version_suffixes_are_kept() {
    check(&[
        (
            "_Znwm@@GLIBCXX_3.4",
            "operator new@@GLIBCXX_3.4",
            "operator new(unsigned long)@@GLIBCXX_3.4",
        ),
        ("_Z1fv@plt", "f@plt", "f()@plt"),
        (
            "_RNvCs1234_3foo3bar@plt",
            "foo::bar@plt",
            "foo[3c1c0]::bar@plt",
        ),
    ]);
}

#[test]
fn other_names_are_unchanged() {
    for name in [
        "",
        "main",
        "i",
        "memcpy@@GLIBC_2.14",
        "_Z",
        "_R",
        "_Z@plt",
        "_Z9a",
        "_Z1é",
        "_RNvB9_1a",
    ] {
        check(&[(name, name, name)]);
    }
}

#[test]
fn rare_grammar_falls_back() {
    let name = "_Z1fIDF16_Evv.cold";
    assert!(fast(name, false).is_err());
    check(&[(name, "f<_Float16>", "void f<_Float16>() [clone .cold]")]);
}
