//! The bugs of the simulated accelerator, which were devised with no sight of the suite.

use tensorjack_conformance::Suite;

use crate::accelerator::{Bug, device};

/// Some cases that show the bug. A whole run for each would take most of an hour.
fn cases(bug: Bug) -> &'static str {
    use Bug::*;
    match bug {
        NormGridClamped => "transformer/layer_norm/f32/contiguous/70001x3",
        StagingRingOverrun => "contracts/uploads_behind_slow_work",
        MaskedFirstTile => "transformer/attention/f32/contiguous/first-tiles-masked",
        StalePackedWeight => "history/linear/f32/contiguous/new-in-place-weights-33x512x256",
        SplitKRemainder => "limits/linear/f32/contiguous/sweep-1x4099x1",
        InPlaceLosesFault => "contracts/errors_pass_every_operand",
        TransposePitch => "grown/contiguous/f32/pitched-transposed/",
        ConvUsesTf32 => "models/conv2d/f32/contiguous/resnet-50-64x256x56x1x1",
        UploadOvertakesReader => "contracts/uploads_behind_slow_work",
        EmbeddingBindingRange => "models/embedding/f32/contiguous/qwen2.5-0.5b-decode",
        SoftmaxPadsWithZero => "grown/softmax/f32/contiguous/grown-1100-far-below-zero",
        StaleZeroMark => "contracts/results_own_their_memory",
        CausalTileSkip => "limits/attention/f32/contiguous/sweep-65x300x48",
        SplitArgReduceTie => "reduction/argmax/f32/contiguous/distant-ties",
        ConvPlanKey => "history/conv2d/f32/contiguous/new-attributes-padded",
        SharedReadback => "contracts/threads_run_every_op",
        OnePassVariance => "grown/layer_norm/f32/contiguous/grown-1100-large-mean",
        CopyGapOverflow => "models/slice_scatter/f32/contiguous/smollm2-135m-decode-at-8300-cache",
        BetaZeroReadsOutput => "product/matmul/f32/contiguous/batched",
        SortScratchLeak => "contracts/memory_is_returned",
        DecodeGroupShift => "models/attention/f32/strided/smollm2-135m-decode-at-2100-cache",
        UploadKeepsFault => "contracts/failures_end_with_their_tensors",
        ColumnSumInF32 => "limits/sum/f32/contiguous/like-terms-1x70001x67",
        CopyEngineOvertakesReader => "contracts/updates_behind_slow_work",
        TopKQuota => "grown/topk/f32/contiguous/grown-17003-",
        ReplayKeepsStart => "contracts/decoding_reads_a_growing_cache",
        ConvCornerIn16Bits => "vision/conv1d/f32/contiguous/long",
        EpsPrintedShort => "transformer/layer_norm/f32/contiguous/eps-1e-12",
        TrimFreesBusyBlocks => "contracts/frees_behind_slow_work",
        IndexFlagOverwritten => "grown/embedding/f32/contiguous/grown-long-index-past-end-first",
        VectorCopyOffset => "product/matmul/f32/offset/64x64x64",
        LossMeanOfMeans => "transformer/cross_entropy/f32/contiguous/5000x3",
        FenceTimeoutIgnored => "contracts/long_waits_end_with_the_work",
        FastTrigWhenLarge => "grown/sin/f32/contiguous/grown-long-special",
        EvictedPipelineKept => "history/softmax/f32/contiguous/new-sizes-and-back",
        GatherAddressInF32 => "limits/gather/f32/contiguous/address-of-24-bits-batch",
        SharedFillArgument => "contracts/threads_run_every_op",
        FiniteMaskSkipsTile => "grown/attention/f32/contiguous/grown-70x200-finite-mask-blind",
        StickyOutOfMemory => "contracts/recovers_from_memory_limit",
        PhiloxRestarts => "limits/rand/f32/contiguous/position-of-24-bits",
        MaskMapOfFirstSequence => "transformer/attention/f32/contiguous/bool-patchy-sequence-mask",
        RefusedLaunchLeaks => "contracts/refusals_return_their_memory",
        SynchronizeJoinsEarlier => "contracts/threads_wait_for_their_work",
        SplitKRepeatsBias => "limits/linear/f32/contiguous/sweep-4x4099x24",
        SoftmaxMissingBarrier => "limits/softmax/f32/contiguous/many-wide-rows",
        FaultMarksFirstOutput => "contracts/errors_pass_every_operand",
        AttentionPlanLeak => "contracts/new_sizes_keep_no_memory",
        IgnoredRowsUnwritten => "grown/cross_entropy_backward/f32/contiguous/grown-classes-ignored",
        UploadsHeldPerThread => "contracts/tensors_pass_between_threads",
        ScratchFreedBeforeLaunch => "contracts/scratch_is_not_shared",
    }
}

fn is_caught(bug: Bug, cases: &str) -> bool {
    let suite = Suite::new().with_filter(cases).with_fail_fast(true);
    suite.run(&device(Some(bug))).failures().next().is_some()
}

#[test]
fn each_bug_fails_cases_that_pass_without_it() {
    let mut filters = Bug::ALL.map(cases).to_vec();
    filters.sort();
    filters.dedup();
    for filter in filters {
        let report = Suite::new().with_filter(filter).run(&device(None));
        assert!(report.passed(), "{report}");
    }
    let missed = Bug::ALL
        .into_iter()
        .filter(|&bug| !is_caught(bug, cases(bug)));
    assert_eq!(Vec::from_iter(missed), []);
}

#[test]
#[ignore = "takes minutes; `.ci/run races` runs it"]
fn each_race_is_caught_in_twenty_runs_of_twenty() {
    for bug in Bug::ALL.into_iter().filter(|bug| bug.is_race()) {
        let caught = (0..20).filter(|_| is_caught(bug, cases(bug))).count();
        println!("{bug:?}: {caught} of 20");
        assert_eq!(caught, 20, "{bug:?}");
    }
}
