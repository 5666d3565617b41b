//! The mistakes that the device can be opened with.

/// One slip in otherwise correct code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Bug {
    /// The norms launch one workgroup a row, and clamp the grid to its limit with no loop over the
    /// rest. Rows past the first 65,535 are never written.
    NormGridClamped,
    /// The staging ring wraps without waiting for the slot's fence. It takes more than 128 small
    /// uploads queued behind slow work.
    StagingRingOverrun,
    /// The online softmax subtracts a running peak that is still -inf. A query gives NaN if it sees
    /// none of the first 64 keys but some later one, as with left padding or a sliding window.
    MaskedFirstTile,
    /// An in-place binary op keeps the buffer's version, so `linear` goes on using the packed copy
    /// of the old weight. It takes 8 rows or more, and a weight large enough to cache.
    StalePackedWeight,
    /// Split-K rounds the length of a part down and drops the remainder. It takes a `linear` of
    /// under 8 rows, and a depth over 4,096 that the parts do not divide, such as 11,008.
    SplitKRemainder,
    /// An in-place kernel is skipped when its source has failed, but the target is not marked. The
    /// download of the target then succeeds, with the old values.
    InPlaceLosesFault,
    /// The tiled transpose takes the source's pitch to be its width. It takes a transposed view of
    /// 64 by 64 or more that was cut from wider rows, as from a fused QKV projection.
    TransposePitch,
    /// Convolution uses TF32 tensor cores unasked. It takes groups of 64 input channels or more,
    /// with channel counts that are multiples of 8.
    ConvUsesTf32,
    /// A large upload writes straight into a recycled block once its last writer is done, though
    /// queued kernels may have yet to read it. It takes a freed input of over 64 KiB, and a backlog.
    UploadOvertakesReader,
    /// The embedding table is bound as one range, which ends at 128 MiB. Reads past that give zero,
    /// as for the last tokens of GPT-2's table.
    EmbeddingBindingRange,
    /// The wide softmax pads its last tile with 0 in place of -inf when it finds the peak. A row of
    /// over 1,024 elements, not in whole tiles and all far below zero, underflows.
    SoftmaxPadsWithZero,
    /// A block stays marked as all zero after an in-place write, so once it is recycled `zeros`
    /// skips the clear. It takes 256 KiB or more, such as a second request's KV cache.
    StaleZeroMark,
    /// Causal attention counts the tiles of the cached keys and of the queries apart, and rounds the
    /// first down. A chunk of queries after a prefix that is not whole tiles of 64 loses keys.
    CausalTileSkip,
    /// The second stage of a split `argmax` or `argmin` lets a later part win a tie. It takes equal
    /// extremes in different runs of 4,096.
    SplitArgReduceTie,
    /// The key of a convolution's plan leaves out padding and dilation, as if the output's shape
    /// implied them. It takes two "same" convolutions that differ only in dilation.
    ConvPlanKey,
    /// The readback buffer is unlocked while the host waits for the copy into it. Two threads that
    /// download at once can get each other's bytes.
    SharedReadback,
    /// A layer norm too wide for registers takes the mean of squares less the squared mean, in
    /// `f32`. It takes rows of over 1,024 elements whose mean is large beside their spread.
    OnePassVariance,
    /// The 2D copy engine holds the gap between rows in 16 bits, counted in 32-byte bursts. An
    /// aligned slice write with a gap of 2 MiB or more, as into a long KV cache, lands elsewhere.
    CopyGapOverflow,
    /// Batched `matmul` multiplies the old output by a beta of zero where it should ignore it. It
    /// takes a recycled block that held an infinity or a NaN.
    BetaZeroReadsOutput,
    /// A sort too long for shared memory never releases its scratch. Each `sort` or `topk` of over
    /// 2,048 elements a lane adds to the bytes in use, until the device runs out.
    SortScratchLeak,
    /// The decode kernel finds a query head's key head with a shift, as if groups were powers of
    /// two. It takes one query, 512 keys or more, and groups of 3, 6 or 7 heads, as in Qwen2.
    DecodeGroupShift,
    /// A mapped upload leaves the block's fault in place, so a good tensor fails to download. It
    /// takes an upload of over 64 KiB into the recycled block of a failed result.
    UploadKeepsFault,
    /// A sum across rows of 32 columns or more gives each column one thread, with one running `f32`
    /// total. It takes tens of thousands of like terms, as in batch statistics or a bias gradient.
    ColumnSumInF32,
    /// The copy engine waits for the writers of its target, but not for queued kernels that have
    /// yet to read it. It takes an in-place slice write of 256 KiB or more, and a backlog.
    CopyEngineOvertakesReader,
    /// Each part of a split `topk` hands on twice its even share of `k`, or 32 if that is more. It
    /// takes winners that crowd into one run of 4,096, as frequent tokens do.
    TopKQuota,
    /// A slice write that has run 64 times on one buffer is replayed from a recording, whose start
    /// is not patched. Later tokens all land on one position of the KV cache.
    ReplayKeepsStart,
    /// Convolution packs the corner of each window into two 16-bit halves. It takes an axis of over
    /// 65,536 positions, such as five seconds of audio.
    ConvCornerIn16Bits,
    /// The norms print `eps` into the kernel's source with six decimals. It takes an `eps` such as
    /// BERT's 1e-12, which becomes 0, and a row with next to no spread.
    EpsPrintedShort,
    /// A full cache gives its blocks back to the driver at once, though queued kernels may have yet
    /// to read them. It takes over 256 MiB of freed tensors, and a backlog.
    TrimFreesBusyBlocks,
    /// Each workgroup stores its verdict on its indices over the one before, so a bad index is
    /// clamped in silence. It takes one that lies before the last run of 1,024.
    IndexFlagOverwritten,
    /// The vector copy checks the alignment of the width and the strides, but not of the offset,
    /// whose low bits the loads ignore. It takes rows of 512 or more in whole fours, cut from an
    /// offset that is not, as with shifted labels.
    VectorCopyOffset,
    /// `cross_entropy` averages the means of its runs of 1,024 rows. It takes runs that count
    /// different numbers of targets, through padding or a short last run.
    LossMeanOfMeans,
    /// A large download or a `synchronize` takes a fence's timeout for its signal. It takes over a
    /// second of queued work.
    FenceTimeoutIgnored,
    /// The `sin` and `cos` for 65,536 elements or more reduce the angle by an `f32` 2π. It takes
    /// large angles, as in the rotary tables of a long context.
    FastTrigWhenLarge,
    /// Evicting a softmax pipeline leaves its key pointing at the slot, which another width then
    /// takes. It takes a return to a width after 256 others, as in a second request.
    EvictedPipelineKept,
    /// `gather` computes addresses on the float unit, which rounds those past 2²⁴. It takes a
    /// source of more elements than that, such as the logits of a batch.
    GatherAddressInF32,
    /// The fill kernel is unlocked between setting its argument and enqueuing it. Two threads that
    /// make constants at once can get each other's value.
    SharedFillArgument,
    /// Attention over several tiles of keys skips one whose added mask is all -10,000 or less, as
    /// if that were -inf. A padding query, with every key so masked, gives zeros.
    FiniteMaskSkipsTile,
    /// A refused allocation stays as the device's last error. The next `synchronize` reports it
    /// again, after the program has recovered with a smaller batch.
    StickyOutOfMemory,
    /// Each dispatch of the generator counts from its own first thread. The stream repeats after
    /// 2²² words, as in the initial values of a large weight.
    PhiloxRestarts,
    /// Attention finds the tiles that a `bool` mask hides from the first sequence alone. It takes a
    /// batch whose first sequence is padded by a whole tile of 64 that another one sees.
    MaskMapOfFirstSequence,
    /// A launch that is refused one of its buffers never releases those that it already has. It
    /// takes a `sort` or `topk` that runs out of memory part of the way.
    RefusedLaunchLeaks,
    /// A `synchronize` shares the fence of one that is under way, though more has been queued
    /// since. It takes two threads, and the later one misses a failure in its own work.
    SynchronizeJoinsEarlier,
    /// Each part of a split-K product runs the whole epilogue, and so adds the bias. It takes a
    /// `linear` with a bias, under 8 rows and a depth over 4,096.
    SplitKRepeatsBias,
    /// The wide softmax has no barrier between reading the peak from shared memory and storing a
    /// sum there, so a late warp takes that sum for the peak. It takes rows of over 1,024, and hits
    /// about one in a thousand.
    SoftmaxMissingBarrier,
    /// A launch marks only its first output as failed. The positions from a `sort` or `topk` of a
    /// failed tensor then download as garbage, with no error.
    FaultMarksFirstOutput,
    /// Tiled attention builds a plan with its own workspace for each shape, and never evicts one.
    /// Past 64 keys each new length adds to the bytes in use, as at every step of a decode.
    AttentionPlanLeak,
    /// The fused gradient of `cross_entropy` returns early for an ignored target, and leaves its
    /// row unwritten. It takes over 1,024 classes, padding and a recycled block.
    IgnoredRowsUnwritten,
    /// Small uploads wait in a batch for each thread, which only that thread's next call sends. It
    /// takes a tensor of up to 64 KiB that a loader thread hands to another.
    UploadsHeldPerThread,
    /// A long sort frees its scratch before the kernel is enqueued, and so can overwrite a tensor
    /// that another thread makes in between. It takes a lane of over 2,048, and two threads.
    ScratchFreedBeforeLaunch,
}

impl Bug {
    /// Every bug.
    pub const ALL: [Bug; 50] = [
        Self::NormGridClamped,
        Self::StagingRingOverrun,
        Self::MaskedFirstTile,
        Self::StalePackedWeight,
        Self::SplitKRemainder,
        Self::InPlaceLosesFault,
        Self::TransposePitch,
        Self::ConvUsesTf32,
        Self::UploadOvertakesReader,
        Self::EmbeddingBindingRange,
        Self::SoftmaxPadsWithZero,
        Self::StaleZeroMark,
        Self::CausalTileSkip,
        Self::SplitArgReduceTie,
        Self::ConvPlanKey,
        Self::SharedReadback,
        Self::OnePassVariance,
        Self::CopyGapOverflow,
        Self::BetaZeroReadsOutput,
        Self::SortScratchLeak,
        Self::DecodeGroupShift,
        Self::UploadKeepsFault,
        Self::ColumnSumInF32,
        Self::CopyEngineOvertakesReader,
        Self::TopKQuota,
        Self::ReplayKeepsStart,
        Self::ConvCornerIn16Bits,
        Self::EpsPrintedShort,
        Self::TrimFreesBusyBlocks,
        Self::IndexFlagOverwritten,
        Self::VectorCopyOffset,
        Self::LossMeanOfMeans,
        Self::FenceTimeoutIgnored,
        Self::FastTrigWhenLarge,
        Self::EvictedPipelineKept,
        Self::GatherAddressInF32,
        Self::SharedFillArgument,
        Self::FiniteMaskSkipsTile,
        Self::StickyOutOfMemory,
        Self::PhiloxRestarts,
        Self::MaskMapOfFirstSequence,
        Self::RefusedLaunchLeaks,
        Self::SynchronizeJoinsEarlier,
        Self::SplitKRepeatsBias,
        Self::SoftmaxMissingBarrier,
        Self::FaultMarksFirstOutput,
        Self::AttentionPlanLeak,
        Self::IgnoredRowsUnwritten,
        Self::UploadsHeldPerThread,
        Self::ScratchFreedBeforeLaunch,
    ];

    /// Whether it shows only under some timings of the threads.
    pub fn is_race(self) -> bool {
        matches!(
            self,
            Self::StagingRingOverrun
                | Self::UploadOvertakesReader
                | Self::SharedReadback
                | Self::CopyEngineOvertakesReader
                | Self::TrimFreesBusyBlocks
                | Self::FenceTimeoutIgnored
                | Self::SharedFillArgument
                | Self::SynchronizeJoinsEarlier
                | Self::SoftmaxMissingBarrier
                | Self::ScratchFreedBeforeLaunch
        )
    }
}
