"""Each rule of the kernel passes, on a few lines of IR."""

import textwrap

import pytest

from ikun.lowering.kernel.parse import parse
from ikun.lowering.kernel.passes import KERNEL_PASSES
from ikun.lowering.kernel.text import show
from ikun.lowering.kernel.verify import verify_module
from ikun.lowering.plan import Branch, Launch, Plan, Variant
from ikun.lowering.target import TARGETS
from ikun.lowering.trace import Log, Lowered
from ikun.model.errors import GraphError

PASSES = {step.name: step for step in KERNEL_PASSES}
FRAME = """module "m"
record "Info" {"n": i64, "a": f32, "b": f32}
kernel k device info "Info" "" {
  entry k i32 32 {"ONE": 1, "WIDTH": 4} ""
  (%x: device const f32*, %y: device f32*) {
    %i: small = thread_index [0]
    %zero: small = const [0]
    %one: small = const [1]
    %n: index = load_info ["n"]
    %a: f32 = load_info ["a"]
BODY
  }
}"""


def run(name, body, target="cuda"):
    module = parse(FRAME.replace("BODY", body))
    verify_module(module)
    variants = (Variant("k", 1, (1, 1, 1), (32, 1, 1)),)
    launch = Launch("k", variants, ("x", "y"), frozenset("y"), module.kernels[0].info, (10, 20, 30))
    log = Log(TARGETS[target])
    lowered = PASSES[name].run(Lowered(module, Plan("m", None, {}, (), {}, (Branch(1, (launch,)),), ())), log)
    verify_module(lowered.module)
    return lowered, {firing.rule.name for firing in log.firings}


def lines(text):
    return [line.strip() for line in textwrap.dedent(text).strip().replace("; ", "\n").split("\n")]


def check(name, before, after, *rules):
    (module, _), fired = run(name, "\n".join(lines(before)))
    frame = set(lines(FRAME)) - {"}"}
    assert [line for line in lines(show(module))[:-2] if line not in frame and not line.startswith("(%")] == lines(
        after
    )
    assert fired >= set(rules) if rules else not fired - {"unused", "unused buffer"}


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        ("%j: small = add %one, %one; store %y, %j, %a", "%j: small = const [2]; store %y, %j, %a", "constant result"),
        ("%j: index = mul %n, %zero; store %y, %j, %a", "%j: index = const [0]; store %y, %j, %a", "constant result"),
        (
            "%j: small = mul %one, %i; %k: small = add %j, %zero; store %y, %k, %a",
            "store %y, %i, %a",
            "gives an operand back",
        ),
        (
            "%c: small = const [64]; %1: index = add %n, %c; %j: index = sub %1, %one",
            "%c: small = const [64]; %1: index = add %n, %c; %2: small = const [63]; %j: index = add %n, %2",
            "join constants",
        ),
        ("%b: f32 = copy %a; store %y, %i, %b", "store %y, %i, %a", "gives an operand back"),
        (
            "%w: i64 = cast %n; %j: index = cast %w; store %y, %j, %a",
            "%w: i64 = cast %n; store %y, %n, %a",
            "convert directly",
        ),
        ('%j: small = constant ["ONE"]', "%j: small = const [1]", "always one"),
        (
            "%v: local f32* = variable %a; %b: f32 = load %v; store %y, %i, %b",
            "%v: local f32* = variable %a; store %y, %i, %a",
            "never assigned",
        ),
        ("for %one, %one, %one (%j: small) {; store %y, %j, %a; }; store %y, %i, %a", "store %y, %i, %a", "short loop"),
        (
            "for %zero, %one, %one (%j: small) {; store %y, %j, %a; }",
            "%j: small = const [0]; store %y, %j, %a",
            "short loop",
        ),
        (
            "%c: bool = lt %one, %zero; %j: small = if %c {; yield %one; } {; yield %i; }; store %y, %j, %a",
            "%c: bool = const [false]; store %y, %i, %a",
            "known branch",
        ),
    ],
)
def test_fold(before, after, rule):
    check("fold-kernels", before, after, rule)


@pytest.mark.parametrize(
    "body",
    [
        "%z: f32 = const [0.0]; %b: f32 = mul %a, %z; %c: f32 = add %a, %z; %d: f32 = sub %a, %a; %e: bool = eq %a, %a",
        "%h: f16 = cast %a; %b: f32 = cast %h",
        "%s: i8 = cast %i; %u: u32 = cast %s; %w: i64 = cast %u",
        "%m: u8 = const [200]; %s: u8 = add %m, %m",
        "%q: small = quotient %one, %zero",
    ],
)
def test_fold_leaves_what_rounds_wraps_or_may_be_nan(body):
    check("fold-kernels", body, body)


def test_powers_of_two_divide_by_shifts_but_truncation_does_not():
    check(
        "select-instructions",
        "%c: small = const [8]; %q: small = quotient %i, %c; %r: small = mod %i, %c; %t: small = div %i, %c",
        """%c: small = const [8]; %1: small = const [3]; %q: small = shr %i, %1
        %2: small = const [7]; %r: small = bit_and %i, %2; %t: small = div %i, %c""",
        "divide by shifting",
        "remainder by masking",
    )


def test_equal_values_and_loads_are_shared():
    check(
        "share-kernels",
        """%p: f32 = load %x, %i; %s: f32 = add %p, %a; store %y, %i, %s; barrier
        %q: f32 = load %x, %i; %t: f32 = add %a, %q; store %y, %one, %t""",
        "%p: f32 = load %x, %i; %s: f32 = add %p, %a; store %y, %i, %s; barrier; store %y, %one, %s",
        "same value",
        "same load",
    )


@pytest.mark.parametrize(
    "body",
    [
        "%p: f32 = load %y, %i; store %y, %one, %a; %q: f32 = load %y, %i",
        '%p: f32 = load %y, %i; barrier ["device"]; %q: f32 = load %y, %i',
        "%p: f32 = load %y, %i; for %zero, %n, %one (%j: index) {; %q: f32 = load %y, %i; store %y, %j, %q; }",
        "%c: bool = lt %i, %n; if %c {; %p: f32 = neg %a; } {; %q: f32 = neg %a; }; %r: f32 = neg %a",
        "%p: f32 = const [0.0]; %q: f32 = const [-0.0]",
        "%p: f32 = shuffle %a, %one; %q: f32 = shuffle %a, %one",
    ],
)
def test_what_may_differ_is_not_shared(body):
    check("share-kernels", body, body)


def test_sharing_keeps_both_origins():
    (module, _), _ = run("share-kernels", '%p: f32 = neg %a from ["p"]\n%q: f32 = neg %a from ["q"]')
    assert module.kernels[0].body.ops[-1].origins == {"p", "q"}


def test_only_what_cannot_fail_is_hoisted():
    loop = "for %zero, %n, %one (%j: index) {"
    rest = "%p: f32 = load %x, %i; %q: index = quotient %i, %n; %s: f32 = mul %p, %e; store %y, %q, %s; }"
    check("hoist", f"{loop}; %e: f32 = exp %a; {rest}", f"%e: f32 = exp %a; {loop}; {rest}", "loop invariant")


def test_a_variable_that_the_loop_assigns_stays_in_it():
    body = """%v: local f32* = variable %a
        for %zero, %n, %one (%j: index) {; %p: f32 = load %v; %e: f32 = exp %p; store %v, %e; }"""
    check("hoist", body, body)


def test_tidy():
    check(
        "tidy",
        """%v: local f32* = local %one; store %v, %zero, %a; %c: bool = lt %i, %n
        if %c {; store %v, %zero, %a; } {; }; if %c {; %p: f32 = load %v, %zero; } {; }""",
        "%v: local f32* = variable %a; %c: bool = lt %i, %n; if %c {; store %v, %a; %p: f32 = load %v; } {; }",
        "array of one",
        "same condition",
    )


def test_a_check_reports_apart_from_its_value():
    check(
        "tidy",
        """%c: bool = lt %i, %n
        %v: f32 = if %c {; %p: f32 = load %x, %i; yield %p; } {; store %y, %zero, %a; yield %a; }""",
        """%c: bool = lt %i, %n; if %c {; } {; store %y, %zero, %a; }
        %v: f32 = if %c {; %p: f32 = load %x, %i; yield %p; } {; yield %a; }""",
        "effect apart",
    )


def test_prune_drops_what_only_feeds_itself_and_keeps_effects():
    check(
        "prune-kernels",
        """%v: local f32* = variable %a; comment ["Goes."]
        for %zero, %n, %one (%j: index) {; %p: f32 = load %v; %e: f32 = exp %p; store %v, %e; }
        comment ["Stays."]; %old: f32 = atomic ["add"] %y, %i, %a; %c: bool = lt %i, %n
        %u: f32, %w: small = if %c {; %e2: f32 = exp %a; yield %e2, %one; } {; yield %a, %zero; }; store %y, %w, %a""",
        """comment ["Stays."]; %old: f32 = atomic ["add"] %y, %i, %a; %c: bool = lt %i, %n
        %w: small = if %c {; yield %one; } {; yield %zero; }; store %y, %w, %a""",
        "unused",
        "never read",
    )


def test_an_unused_buffer_leaves_the_launch_too():
    (module, plan), fired = run("prune-kernels", "store %y, %i, %a")
    assert [buffer.name for buffer in module.kernels[0].body.arguments] == ["y"]
    assert plan.launches[0].buffers == ("y",) and "unused buffer" in fired


def test_the_info_struct_is_read_once_and_holds_what_is_read():
    body = '%c: bool = lt %i, %n\nif %c {\n%again: f32 = load_info ["a"]\nstore %y, %i, %again\n} {\n}'
    (module, plan), fired = run("bind-info", body)
    kernel, launch = module.kernels[0], plan.launches[0]
    assert [op.attr for op in kernel.body.walk() if op.name == "load_info"] == ["n", "a"]
    assert [op.name for op in kernel.body.ops[:2]] == ["load_info"] * 2
    assert launch.info == kernel.info and [name for name, _ in kernel.info.fields] == ["n", "a"]
    assert launch.values == (10, 20) and fired == {"bind a field", "unused field"}


@pytest.mark.parametrize(
    ("body", "message"),
    [('%d: f64 = cast %a from ["culprit"]', "no f64"), ('%t: shared f32* = shared [8193] from ["culprit"]', "32768")],
)
def test_metal_s_limits_are_refused_at_their_node(body, message):
    run("fit-limits", body, "cuda")
    with pytest.raises(GraphError, match=f"culprit.*{message}"):
        run("fit-limits", body, "metal")


def test_a_pack_of_one_is_a_load_and_a_store():
    check(
        "fold-kernels",
        "%v: local f32* = local %one; load_pack %v, %zero, %x, %i, %one; store_pack %v, %zero, %y, %i, %one, %n",
        """%v: local f32* = local %one; %1: f32 = load %x, %i; store %v, %zero, %1
        store_pack %v, %zero, %y, %i, %one, %n""",
        "pack of one",
    )


def test_a_loop_from_a_value_to_the_next_is_its_body():
    start = "%1: small = add %one, %i"
    loop = "for %i, %1, %one (%j: small) {; store %y, %j, %a; }"
    check("fold-kernels", f"{start}; {loop}", f"{start}; store %y, %i, %a", "short loop")


def test_a_division_is_hoisted_once_its_divisor_has_divided():
    first, loop = "%q: index = quotient %i, %n", "for %zero, %n, %one (%j: index) {"
    moved, rest = "%r: index = remainder %i, %n", "store %y, %r, %a; }"
    check("hoist", f"{first}; {loop}; {moved}; {rest}", f"{first}; {moved}; {loop}; {rest}", "loop invariant")
    guarded = f"%c: bool = lt %i, %n; if %c {{; {first}; }} {{; }}; {loop}; {moved}; {rest}"
    check("hoist", guarded, guarded)


TESTS = "%no: bool = const [false]; %c: bool = lt %i, %n; %d: bool = lt %a, %a; %both: bool = and %c, %d"
ACT = "{; store %y, %i, %a; } {; }"


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        (f"if %both {{; if %c {ACT}; }} {{; }}", f"if %both {ACT}", "already decided"),
        (
            "if %c {; } {; %b: f32 = neg %a; %s: f32 = select %c, %a, %b; store %y, %i, %s; }",
            "if %c {; } {; %b: f32 = neg %a; store %y, %i, %b; }",
            "already decided",
        ),
        (f"%e: bool = and %d, %both; if %e {ACT}", f"if %both {ACT}", "implied"),
        (
            f"%r: bool = if %c {{; yield %d; }} {{; yield %no; }}; %e: bool = and %r, %c; if %e {ACT}",
            f"%r: bool = if %c {{; yield %d; }} {{; yield %no; }}; if %r {ACT}",
            "implied",
        ),
        (
            f"%r: bool = if %c {{; yield %c; }} {{; yield %no; }}; if %r {ACT}",
            f"if %c {{; }} {{; }}; if %c {ACT}",
            "the condition itself",
        ),
    ],
)
def test_settled_conditions(before, after, rule):
    check("settle-conditions", f"{TESTS}; {before}", f"{TESTS}; {after}", rule)


def test_a_failed_pair_of_tests_says_nothing_of_either():
    body = f"{TESTS}; if %both {{; }} {{; if %c {ACT}; }}; if %c {{; if %both {ACT}; }} {{; }}"
    check("settle-conditions", body, body)


def test_a_branch_on_what_one_arm_gives_moves_into_that_arm():
    chosen = "%r: bool = if %c {; yield %d; } {; yield %no; }"
    check("tidy", f"{TESTS}; {chosen}; if %r {ACT}", f"{TESTS}; if %c {{; if %d {ACT}; }} {{; }}", "nested condition")
    two_sided = f"{TESTS}; {chosen}; if %r {{; }} {{; store %y, %i, %a; }}"
    check("tidy", two_sided, two_sided)


def test_a_condition_that_both_halves_of_a_check_need_stays():
    chosen = f"{TESTS}; %r: bool = if %c {{; yield %d; }} {{; yield %no; }}"
    check(
        "tidy",
        f"{chosen}; %v: f32 = if %r {{; store %y, %i, %a; yield %a; }} {{; yield %a; }}",
        f"{chosen}; if %r {{; store %y, %i, %a; }} {{; }}; %v: f32 = if %r {{; yield %a; }} {{; yield %a; }}",
        "effect apart",
    )


@pytest.mark.parametrize(("between", "stored"), [("barrier", "%v"), ("store %v, %zero, %a", "%u")])
def test_a_copy_is_not_stored_while_its_source_is_the_same(between, stored):
    start = f"""%w: small = constant ["WIDTH"]; %v: local f32* = local %w; %u: local f32* = local %w
        for %zero, %w, %one (%j: small) {{; %p: f32 = load %v, %j; store %u, %j, %p; }}; {between}"""
    end = "store_pack {}, %zero, %y, %i, %w"
    rules = ["store directly"] * (stored == "%v")
    check("forward-copies", f"{start}; {end.format('%u')}", f"{start}; {end.format(stored)}", *rules)


@pytest.mark.parametrize("name", ["share-kernels", "prune-kernels"])
def test_a_function_keeps_its_own_constants_and_all_its_results(name):
    (module, _), _ = run(
        name,
        """%two: f32 = const [2.0]
        %p: f32, %q: f32 = call ["f"] %a, %two (%l: f32, %r: f32) {
        %own: f32 = const [2.0]
        %s: f32 = mul %r, %own
        yield %l, %s
        }
        store %y, %i, %p""",
    )
    (call,) = (op for op in module.kernels[0].body.ops if op.name == "call")
    assert ([op.name for op in call.regions[0].ops], len(call.results)) == (["const", "mul"], 2)
