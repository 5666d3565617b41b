use tensorjack::{DType, Result, Tensor};
use tensorjack_autodiff::{grad, variable};
use tensorjack_graph::Graph;

use crate::{assert_close, assert_fails, cpu, names, normal};

#[test]
fn constants_fold_and_dead_ops_go() -> Result<()> {
    let x = normal(&[3], 0);
    let graph = Graph::record(&[&x], |x| {
        x[0].exp()?;
        let ramp = Tensor::arange(0, 3, 1, DType::F32, x[0].device())?.mul(2)?;
        Ok(vec![x[0].sub(&ramp)?, ramp, x[0].clone()])
    })?;
    assert_eq!(names(&graph), ["exp", "arange", "mul", "sub"]);
    let plan = graph.plan(&cpu())?;
    assert_eq!(names(plan.graph()), ["sub"]);
    let outputs = plan.run(&[&Tensor::ones([3], DType::F32, &cpu())?])?;
    assert_eq!(
        Tensor::cat(&outputs, 0)?.to_vec::<f32>()?,
        [1.0, -1.0, -3.0, 0.0, 2.0, 4.0, 1.0, 1.0, 1.0]
    );
    assert_fails(plan.run(&[&normal(&[4], 0)]), "recorded on (f32[3])");
    Ok(())
}

#[test]
fn values_are_freed_and_inputs_are_kept() -> Result<()> {
    // What other tests hold meanwhile is small beside this.
    let device = cpu();
    let x = Tensor::ones([2048, 2048], DType::F32, &device)?;
    let chain = |x: &[Tensor]| {
        (0..20)
            .try_fold(x[0].clone(), |sum, _| x[0].add(&sum.transpose(0, 1)?))
            .map(|it| vec![it])
    };
    let plan = Graph::record(&[&x], chain)?.plan(&device)?;
    device.reset_peak();
    let y = plan.run(&[&x])?;
    // The input, the last sum, its transpose and the next sum.
    assert!(device.counters().peak_bytes < Some(9 * x.spec().byte_len() / 2));
    assert_eq!([y[0].to_vec::<f32>()?[9], x.to_vec()?[9]], [21.0, 1.0]);
    Ok(())
}

#[test]
fn no_value_is_read_or_leaves_its_recording() -> Result<()> {
    let (x, mut kept) = (normal(&[3], 0), None);
    assert_fails(
        Graph::record(&[&x], |x| x[0].sum_all()?.item::<f32>().map(|_| vec![])),
        "reads a value back",
    );
    assert_fails(
        Graph::record(&[&x], |x| Ok(vec![x[0].nonzero()?])),
        "reads a value back",
    );
    assert!(Graph::record(&[&x], |x| Ok(vec![x[0].without_interceptors().exp()?])).is_err());
    Graph::record(&[&x], |x| Ok(vec![kept.insert(x[0].exp()?).clone()]))?;
    let kept = kept.unwrap();
    assert_fails(kept.exp(), "after its recording has ended");
    assert_fails(
        Graph::record(&[&x], |_| Ok(vec![kept.clone()])),
        "another recording",
    );
    Ok(())
}

#[test]
fn gradients_can_be_recorded_and_flow_through_a_replay() -> Result<()> {
    let x = normal(&[5], 0);
    let slope = |x: &Tensor, function: &dyn Fn(&Tensor) -> Result<Tensor>| {
        let x = variable(x)?;
        grad(&function(&x)?.sum_all()?, &[&x])
    };
    let recorded = Graph::record(&[&x], |x| slope(&x[0], &Tensor::sin))?.plan(&cpu())?;
    assert_close(&recorded.run(&[&x])?[0], &x.cos()?);
    let sine = Graph::record(&[&x], |x| Ok(vec![x[0].sin()?]))?.plan(&cpu())?;
    assert_close(
        &slope(&x, &|x| Ok(sine.run(&[x])?.remove(0)))?[0],
        &x.cos()?,
    );
    Ok(())
}

#[test]
fn it_prints_as_text_and_for_graphviz() -> Result<()> {
    let weight = normal(&[3], 1);
    let graph = Graph::record(&[&normal(&[2, 3], 0)], |x| {
        Ok(vec![x[0].mul(&weight)?.topk(1, 1, true)?.1])
    })?;
    let text = "%0: f32[2, 3] = input\n%1: f32[3] = constant\n%2: f32[2, 3] = mul(%0, %1)\n\
        %3: f32[2, 1], %4: u32[2, 1] = topk(%2, dim=1, k=1, largest=true)\nreturn %4";
    let sorted = |text: &str| {
        text.split([',', ')'])
            .map(String::from)
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(sorted(&graph.to_string()), sorted(text));
    let dot = graph.to_dot();
    for line in [
        r#"v2 [label="mul\n%2: f32[2, 3]"];"#,
        r#"v1 -> v2 [label="%1"];"#,
        r#"v3 -> output0 [label="%4"];"#,
    ] {
        assert!(dot.contains(line), "{line} is not in {dot}");
    }
    Ok(())
}
