use proptest::prelude::*;
use serde_json::{from_value, json};

use super::Expressions;
use crate::model::dra::device::Slice;

fn evaluate(expression: &str) -> Result<bool, String> {
    let attributes = json!({
        "productName": {"string": "NVIDIA H100 80GB HBM3"}, "index": {"int": 3}, "mig": {"bool": false},
        "driverVersion": {"version": "580.65.6"}, "resource.kubernetes.io/pcieRoot": {"string": "pci0000:64"},
    });
    let device = json!({"name": "gpu-0", "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}});
    let pool = json!({"name": "p", "generation": 1, "resourceSliceCount": 1});
    let spec =
        json!({"driver": "gpu.nvidia.com", "pool": pool, "allNodes": true, "devices": [device]});
    let slice = Slice::of(from_value(json!({"metadata": {}, "spec": spec})).unwrap());
    let expressions =
        Expressions::compile([&expression.replace("OWN", "device.attributes['gpu.nvidia.com']")])?;
    let mut results = expressions.evaluate("gpu.nvidia.com", &slice.devices[0].traits);
    results.next().unwrap()
}

const TRUE: &[&str] = &[
    "device.driver == 'gpu.nvidia.com' && OWN.index == 3 && !OWN.mig && !device.allowMultipleAllocations",
    "OWN.productName.lowerAscii().matches('^.*h100.*$') && !matches(OWN.productName, 'A\\\\d')",
    "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')",
    "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0",
    "device.capacity['gpu.nvidia.com'].memory == quantity('81920Mi')",
    "OWN.driverVersion.isGreaterThan(semver('580.9.0')) && OWN.driverVersion != '580.65.6'",
    "!has(device.attributes['other.example.com'].index) && size(device.capacity['other.example.com']) == 0",
    "'index' in OWN && !('other.example.com' in device.attributes) && size(device.attributes) == 2",
    "OWN.?missing.orValue(7) == 7 && OWN.?driverVersion.orValue(semver('0.0.0')).major() == 580",
    "OWN.?index.orValue(OWN.missing) == 3 && OWN.?missing.or(OWN.?index).or(optional.of(OWN.missing)).value() == 3",
    "lists.range(3).map(i, string(i)).join('-').replace('-', '') == '012' && [1].all(i, {'k': i}.k == 1 && has(OWN.mig))",
    "cel.bind(gpu, OWN, gpu.index > 2 && cel.bind(gpu, 1, gpu == 1))",
    "device.attributes.exists(domain, domain.endsWith('.io')) && [1, 3].exists(i, i == OWN.index)",
    "!(OWN.missing && false) && (OWN.missing || true) && (true || OWN.missing)",
    "semver('v1.02', true) == semver('1.2.0+build') && !isSemver('v1.2.3') && !isSemver('1.2-rc', true)",
    "semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10')) && semver('1.0.0-rc').isLessThan(semver('1.0.0'))",
    "!quantity('1500m').isInteger() && quantity('1500m').asApproximateFloat() == 1.5 && !isQuantity('1GB')",
];

#[test]
fn selectors_see_the_device_as_kubernetes_shows_it() {
    for expression in TRUE {
        assert_eq!(evaluate(expression), Ok(true), "{expression}");
        assert_eq!(
            evaluate(&format!("!({expression})")),
            Ok(false),
            "{expression}"
        );
    }
}

#[test]
fn an_expression_that_fails_says_why() {
    for (expression, why) in [
        ("OWN.profile == '1g'", "it has no profile"),
        (
            "device.attributes['other.example.com'].index == 3",
            "it has no index",
        ),
        ("OWN.index", "its result is a int, not a bool"),
        ("isURL('x')", "Oarlock does not implement isURL"),
        ("OWN.all(name, value, true)", "all with two variables"),
        ("quantity('1') < quantity('2')", "no matching overload"),
        ("quantity('1m').asInteger() == 0", "the quantity is no int"),
        ("'a'.matches('(')", "matches"),
        ("1 +", "cannot be read"),
    ] {
        let error = evaluate(expression).unwrap_err();
        assert!(error.contains(why), "{expression}: {error}");
    }
}

/// The API server finds these cheap, and also larger ones that would take gigabytes.
#[test]
fn an_expression_cannot_take_much_memory() {
    let (times, letters) = (20, "a".repeat(1000));
    for (expression, why) in [
        (
            format!("[0]{}.size() == 1", ".map(x, [x, x])".repeat(times)),
            "too large",
        ),
        (
            format!("['a']{}.size() == 1", ".map(x, x + x)".repeat(times)),
            "too large",
        ),
        (
            format!(
                "[0]{}.size() == 1",
                ".map(x, {1: optional.of(x), 2: optional.of(x)})".repeat(times)
            ),
            "too large",
        ),
        (
            format!("'{letters}'.replace('', '{letters}') != ''"),
            "too large",
        ),
        ("lists.range(100000).size() > 0".into(), "too large"),
        (
            format!("'a'.matches('{}')", "(a?)".repeat(times * 2)),
            "too many groups",
        ),
    ] {
        let error = evaluate(&expression).unwrap_err();
        assert!(error.contains(why), "{expression}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn quantities_agree_with_whole_numbers(a in -99_999_i64..99_999, b in -999_i64..999) {
        let (own, other, sum) = (format!("quantity('{a}m')"), format!("quantity('{b}Ki')"), a + b * 1_024_000);
        let order = a.cmp(&(b * 1_024_000));
        for law in [
            format!("{own}.compareTo({other}) == {}", order as i8),
            format!("{own}.isLessThan({other}) == {} && {own}.isGreaterThan({other}) == {}", order.is_lt(), order.is_gt()),
            format!("{own}.add({other}) == quantity('{sum}e-3') && {own}.add({other}).sub({other}) == {own}"),
            format!("{own}.add({b}) == quantity('{}m') && {own}.sub({b}).add({b}) == {own}", a + b * 1000),
            format!("sign({own}) == {0} && {own}.sign() == {0}", a.signum()),
            format!("{own}.isInteger() == {} && {other}.asInteger() == {}", a % 1000 == 0, b * 1024),
            format!("isQuantity('{a}m') && {other}.asApproximateFloat() == {}.0", b * 1024),
        ] {
            prop_assert_eq!(evaluate(&law), Ok(true), "{}", law);
        }
    }

    #[test]
    fn versions_are_ordered_as_their_numbers(a in [0..12_u8, 0..3, 0..12], b in [0..12_u8, 0..3, 0..12]) {
        let [own, other] = [a, b].map(|[major, minor, patch]| format!("semver('{major}.{minor}.{patch}')"));
        for law in [
            format!("{own}.compareTo({other}) == {} && ({own} == {other}) == {}", a.cmp(&b) as i8, a == b),
            format!("{own}.isLessThan({other}) == {} && {own}.isGreaterThan({other}) == {}", a < b, a > b),
            format!("[{own}.major(), {own}.minor(), {own}.patch()] == {a:?}"),
            format!("semver('v0{}.{}.00{}', true) == {own} && !isSemver('0{0}.0.0') && isSemver('{0}', true)", a[0], a[1], a[2]),
        ] {
            prop_assert_eq!(evaluate(&law), Ok(true), "{}", law);
        }
    }
}

proptest! {
    /// The release build aborts on a panic.
    #[test]
    fn no_expression_makes_the_evaluator_panic(text in crate::fuzz::mutated(TRUE)) {
        let first = evaluate(&text);
        prop_assert_eq!(first.is_ok(), evaluate(&format!(" {text}")).is_ok());
    }
}
