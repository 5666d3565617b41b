//! The report as JSON.

use serde::{Serialize, Serializer};
use serde_json::json;

use super::{Failure, Record, Report, Tally};

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let cell = |records: &[Record]| {
            let tally = Tally::of(records);
            json!({
                "op": records[0].op,
                "dtype": records[0].dtype,
                "passed": tally.passed,
                "failed": tally.failed,
                "unsupported": tally.unsupported,
                "route": tally.route(),
                "worst_share": tally.worst_share,
            })
        };
        let cells = self
            .records
            .chunk_by(|a, b| (a.op, a.dtype) == (b.op, b.dtype))
            .map(cell);
        let tally = Tally::of(&self.records);
        let summary = json!({
            "name": self.device.backend(),
            "device": self.device.to_string(),
            "description": self.device.description(),
            "passed": tally.passed,
            "failed": tally.failed,
            "unsupported": tally.unsupported,
            "seconds": self.seconds(),
            "failures": self.failures().map(Failure::to_json).collect::<Vec<_>>(),
            "cells": cells.collect::<Vec<_>>(),
        });
        summary.serialize(serializer)
    }
}
