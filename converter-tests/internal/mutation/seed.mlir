#loc1 = loc("x")
module @seed attributes {mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<1x4x4x2xf32> loc("x"), %i: tensor<3x1xi32>) -> (tensor<3x2xf32> {jax.result_info = "result['a']"}, tensor<4x2xf32>, tensor<4xi32>) {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %w = stablehlo.constant dense<[[[[1.0, -2.0], [0.5, 3.0]]]]> : tensor<1x1x2x2xf32>
    %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[0, 0], [0, 0]], lhs_dilate = [1, 1]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x4x4x2xf32>, tensor<1x1x2x2xf32>) -> tensor<1x4x4x2xf32> loc(#loc2)
    %1 = "stablehlo.reduce_window"(%0, %low) <{window_dimensions = array<i64: 1, 2, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>, padding = dense<0> : tensor<4x2xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.maximum %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }) : (tensor<1x4x4x2xf32>, tensor<f32>) -> tensor<1x2x2x2xf32>
    %2 = stablehlo.reshape %1 : (tensor<1x2x2x2xf32>) -> tensor<4x2xf32>
    %3 = "stablehlo.gather"(%2, %i) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 2>}> : (tensor<4x2xf32>, tensor<3x1xi32>) -> tensor<3x2xf32>
    %4 = "stablehlo.scatter"(%2, %i, %3) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }) : (tensor<4x2xf32>, tensor<3x1xi32>, tensor<3x2xf32>) -> tensor<4x2xf32>
    %5:2 = stablehlo.while(%n = %one, %y = %4) : tensor<i32>, tensor<4x2xf32>
    cond {
      %go = stablehlo.compare LE, %n, %one, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    } do {
      %next = stablehlo.shift_left %n, %one : tensor<i32>
      %z = "stablehlo.case"(%n) ({
        stablehlo.return %y : tensor<4x2xf32>
      }, {
        %t = func.call @mix(%y) : (tensor<4x2xf32>) -> tensor<4x2xf32>
        stablehlo.return %t : tensor<4x2xf32>
      }) : (tensor<i32>) -> tensor<4x2xf32>
      stablehlo.return %next, %z : tensor<i32>, tensor<4x2xf32>
    }
    %6 = stablehlo.reduce(%4 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4x2xf32>, tensor<f32>) -> tensor<4xf32>
    %7 = stablehlo.iota dim = 0 : tensor<4xi32>
    %8:2 = "stablehlo.sort"(%6, %7) <{dimension = 0 : i64}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<i32>, %d: tensor<i32>):
      %e = stablehlo.compare GT, %a, %b, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %e : tensor<i1>
    }) : (tensor<4xf32>, tensor<4xi32>) -> (tensor<4xf32>, tensor<4xi32>)
    return %3, %5#1, %8#1 : tensor<3x2xf32>, tensor<4x2xf32>, tensor<4xi32>
  }
  func.func private @mix(%v: tensor<4x2xf32>) -> tensor<4x2xf32> {
    %k = stablehlo.constant dense<"0x0000803F000000400000404000008040"> : tensor<2x2xf32>
    %s = stablehlo.constant dense<2.5> : tensor<f32>
    %0 = stablehlo.dot_general %v, %k, contracting_dims = [1] x [0] : (tensor<4x2xf32>, tensor<2x2xf32>) -> tensor<4x2xf32>
    %1 = stablehlo.pad %0, %s, low = [1, 0], high = [0, -1], interior = [1, 1] : (tensor<4x2xf32>, tensor<f32>) -> tensor<8x2xf32>
    %2 = stablehlo.slice %1 [1:8:2, 0:2] : (tensor<8x2xf32>) -> tensor<4x2xf32>
    %3 = stablehlo.broadcast_in_dim %s, dims = [] : (tensor<f32>) -> tensor<4x2xf32>
    %4 = stablehlo.divide %2, %3 : tensor<4x2xf32>
    return %4 : tensor<4x2xf32>
  }
}
#loc2 = loc("jit(f)/Conv_0/conv"(#loc1))
