//! `+`, `-`, `*` and `/`. Each gives a `Result`, as the method of its name does.

use core::ops;

use super::{Argument, Tensor};
use crate::Result;
use crate::op::{BinaryOp, ElementwiseOp};

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'a, T: Into<Argument<'a>>> ops::$operator<T> for &Tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: T) -> Result<Tensor> {
                self.binary(BinaryOp::$operator, other.into())
            }
        }

        impl<'a, T: Into<Argument<'a>>> ops::$operator<T> for Tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: T) -> Result<Tensor> {
                self.binary(BinaryOp::$operator, other.into())
            }
        }

        impl ops::$operator<Tensor> for Tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: Tensor) -> Result<Tensor> {
                Tensor::$method(&self, &other)
            }
        }

        impl ops::$operator<Tensor> for &Tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: Tensor) -> Result<Tensor> {
                Tensor::$method(self, &other)
            }
        }

        impl ops::$operator<Tensor> for f64 {
            type Output = Result<Tensor>;

            fn $method(self, tensor: Tensor) -> Result<Tensor> {
                ops::$operator::$method(self, &tensor)
            }
        }

        impl ops::$operator<&Tensor> for f64 {
            type Output = Result<Tensor>;

            fn $method(self, tensor: &Tensor) -> Result<Tensor> {
                let op = BinaryOp::$operator;
                tensor.run(ElementwiseOp::WithScalar { op, value: self.into(), reversed: true }, &[])
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for &Tensor {
    type Output = Result<Tensor>;

    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl ops::Neg for Tensor {
    type Output = Result<Tensor>;

    fn neg(self) -> Result<Tensor> {
        Tensor::neg(&self)
    }
}
