//! The interceptor that writes ops down, and runs none.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tensorjack::backend::Buffer;
use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::{Op, ViewOp};
use tensorjack::{CoreError, DType, Device, Result, Spec, Tensor};

use crate::graph::{Graph, Id};

/// What a recorded value has for a buffer. No backend takes it, so a value that sheds its
/// interceptors cannot be computed with unseen, and pass for a constant.
struct Placeholder {
    id: Id,
    recorder: Weak<Recorder>,
}

struct Recorder {
    this: Weak<Self>,
    /// Until the function returns.
    recording: Mutex<Option<Recording>>,
}

struct Recording {
    graph: Graph,
    constants: HashMap<View, Id>,
}

/// A buffer, a dtype, an offset, and the size and stride of each dim.
type View = (usize, DType, usize, Vec<(usize, usize)>);

fn refusal(message: &str) -> CoreError {
    CoreError::invalid_argument("record", message)
}

impl Graph {
    /// Calls `function` on stand-ins for `inputs`, and notes its ops in place of running them. Only
    /// the shapes, dtypes and devices of `inputs` count. Any other tensor that it uses is a constant.
    ///
    /// Reading the values of a stand-in, or of any result, is an error, and so is using one afterwards.
    /// So give the function its own copy of what it changes, such as a cache. A custom op is recorded
    /// as its portable version.
    pub fn record(
        inputs: &[&Tensor],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let graph = Self::new(inputs.iter().map(|input| input.spec()));
        let recording = Mutex::new(Some(Recording {
            graph,
            constants: HashMap::new(),
        }));
        let recorder = Arc::new_cyclic(|this| Recorder {
            this: this.clone(),
            recording,
        });
        let stand_ins = inputs
            .iter()
            .enumerate()
            .map(|(id, input)| recorder.placeholder(id, &input.spec(), input.device()));
        let outputs = function(&stand_ins.collect::<Result<Vec<_>>>()?);
        let mut recording = recorder
            .lock()
            .take()
            .expect("only this call ends the recording");
        let ids = outputs?
            .into_iter()
            .map(|output| recorder.id_of(&mut recording, &output));
        recording.graph.outputs = ids.collect::<Result<_>>()?;
        Ok(recording.graph)
    }
}

impl Recorder {
    fn lock(&self) -> std::sync::MutexGuard<'_, Option<Recording>> {
        self.recording
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn placeholder(&self, id: Id, spec: &Spec, device: &Device) -> Result<Tensor> {
        let (recorder, this) = (
            self.this.clone(),
            self.this.upgrade().expect("this is borrowed from it"),
        );
        let device = device.without_interceptors().with_interceptor(this);
        Tensor::from_buffer(Buffer::new(Placeholder { id, recorder }), spec, &device)
    }

    fn id_of(&self, Recording { graph, constants }: &mut Recording, tensor: &Tensor) -> Result<Id> {
        let (buffer, layout) = (tensor.operand().buffer(), tensor.layout());
        let Ok(placeholder) = buffer.get::<Placeholder>() else {
            let view = (
                buffer.id(),
                tensor.dtype(),
                layout.offset(),
                layout.dims().collect(),
            );
            return Ok(*constants
                .entry(view)
                .or_insert_with(|| graph.add_constant(tensor.without_interceptors())));
        };
        if !placeholder.recorder.ptr_eq(&self.this) {
            return Err(refusal("a value comes from another recording"));
        }
        if layout.is_dense() && layout.shape() == graph.spec(placeholder.id).shape() {
            return Ok(placeholder.id);
        }
        // A view that was taken with no interceptors, as a cache takes them.
        let (shape, strides, offset) = (
            layout.shape().into(),
            layout.strides().into(),
            layout.offset(),
        );
        Ok(graph.add_node(
            ViewOp::Strided {
                shape,
                strides,
                offset,
            }
            .into(),
            vec![placeholder.id],
        )?[0])
    }
}

impl Interceptor for Recorder {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        if let Op::Custom(_) = call.op() {
            return call.decompose();
        }
        let mut recording = self.lock();
        let recording = recording
            .as_mut()
            .ok_or_else(|| refusal("a value is used after its recording has ended"))?;
        let inputs = call
            .inputs()
            .iter()
            .map(|input| self.id_of(recording, input));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let ids = match call.op() {
            // A graph replays on one device.
            Op::ToDevice => inputs,
            op => recording
                .graph
                .add_checked_node(op.clone(), inputs, call.outputs().into()),
        };
        let results = ids.into_iter().zip(call.outputs());
        results
            .map(|(id, spec)| self.placeholder(id, spec, call.device()))
            .collect()
    }

    fn allow_read(&self, tensor: &Tensor) -> Result<()> {
        match tensor.operand().buffer().get::<Placeholder>() {
            Ok(_) => Err(refusal(
                "the function reads a value back, which it cannot do while it is recorded",
            )),
            Err(_) => Ok(()),
        }
    }
}
