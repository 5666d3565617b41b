//! The report as JSON.

use serde::{Serialize, Serializer};
use serde_json::json;

use super::suspects::suspects;
use super::{Failure, Record, Report, Tally, grouped};

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let cell = |records: Vec<&Record>| {
            let tally = Tally::of(records.iter().copied());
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
        let cells = grouped(&self.records, |record| (record.op, record.dtype));
        let known = self.known_failures().map(|(failure, reason)| {
            json!({"name": failure.name(), "message": failure.message(), "reason": reason})
        });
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
            "suspects": suspects(&self.records),
            "known_failures": known.collect::<Vec<_>>(),
            "cells": cells.into_iter().map(cell).collect::<Vec<_>>(),
        });
        summary.serialize(serializer)
    }
}
