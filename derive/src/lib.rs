//! `#[derive(Module)]`. Use it through `tensorjack-nn`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Fields, Result, Type, parse_macro_input, parse_quote};

/// Types that can hold no parameter, and so need no `#[module(skip)]`.
const PLAIN: &str = "bool u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64 String";

/// Implements `Module` for a struct or an enum, whose children are its fields, in order.
///
/// Numbers, bools and strings are passed over. Any other field must be a module or be marked
/// `#[module(skip)]`, so that no parameter is left out of training unnoticed.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let variants: Vec<(TokenStream, &Fields)> = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => Vec::from_iter(data.variants.iter().map(|variant| {
            let name = &variant.ident;
            (quote!(Self::#name), &variant.fields)
        })),
        Data::Union(_) => return Err(Error::new(input.span(), "a union cannot be a module")),
    };
    let (mut arms, mut types) = (Vec::new(), Vec::new());
    for (path, fields) in variants {
        let (mut bindings, mut children) = (Vec::new(), Vec::new());
        for (field, member) in fields.iter().zip(fields.members()) {
            if is_child(field)? {
                // With the field's span, an error about a missing impl points at the field.
                let name = format_ident!("child{}", children.len(), span = field.ty.span());
                bindings.push(quote!(#member: #name));
                children.push(quote_spanned!(field.ty.span()=> #name));
                types.push(&field.ty);
            }
        }
        arms.push(quote!(#path { #(#bindings,)* .. } => ::std::vec![#(#children),*]));
    }
    let module = quote!(::tensorjack_nn::Module);
    if !input.generics.params.is_empty() {
        let bounds = &mut input.generics.make_where_clause().predicates;
        bounds.push(parse_quote!(Self: 'static));
        types
            .iter()
            .for_each(|it| bounds.push(parse_quote!(#it: #module)));
    }
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        impl #generics #module for #name #arguments #bounds {
            fn children(&self) -> ::std::vec::Vec<&dyn #module> {
                match self { #(#arms,)* }
            }

            fn children_mut(&mut self) -> ::std::vec::Vec<&mut dyn #module> {
                match self { #(#arms,)* }
            }
        }
    })
}

fn is_child(field: &Field) -> Result<bool> {
    let mut is_skipped = false;
    for attribute in field.attrs.iter().filter(|it| it.path().is_ident("module")) {
        attribute.parse_nested_meta(|meta| {
            is_skipped = meta.path.is_ident("skip");
            is_skipped
                .then_some(())
                .ok_or_else(|| meta.error("expected `skip`"))
        })?;
    }
    let is_plain =
        matches!(&field.ty, Type::Path(it) if PLAIN.split(' ').any(|name| it.path.is_ident(name)));
    Ok(!is_skipped && !is_plain)
}
