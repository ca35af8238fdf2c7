#include "gpu/jit/sources.hpp"

#include <string>
#include <type_traits>

#include "gpu/function/program.hpp"

namespace onchip::cuda {
namespace {

struct AnyField {
  template <typename T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

// An aggregate has as many fields as its longest initialiser.
template <typename T, typename... Fields>
constexpr int field_count() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <typename T>
std::string initialiser(const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else if constexpr (std::is_enum_v<T>) {
    return "onchip::AnyEnum{" + std::to_string(static_cast<int>(value)) + "}";
  } else {
    std::string text = "{";
    [[maybe_unused]] const auto write = [&](const auto&... fields) { ((text += initialiser(fields) + ", "), ...); };
    static_assert(field_count<T>() <= 12, "nest some fields in a struct, or add a line below");
    // C++20 can reach an aggregate's fields only through a structured binding of the right length.
#define ONCHIP_FIELDS(count, ...)              \
  if constexpr (field_count<T>() == (count)) { \
    const auto& [__VA_ARGS__] = value;         \
    write(__VA_ARGS__);                        \
  }
    ONCHIP_FIELDS(1, a)
    ONCHIP_FIELDS(2, a, b)
    ONCHIP_FIELDS(3, a, b, c)
    ONCHIP_FIELDS(4, a, b, c, d)
    ONCHIP_FIELDS(5, a, b, c, d, e)
    ONCHIP_FIELDS(6, a, b, c, d, e, f)
    ONCHIP_FIELDS(7, a, b, c, d, e, f, g)
    ONCHIP_FIELDS(8, a, b, c, d, e, f, g, h)
    ONCHIP_FIELDS(9, a, b, c, d, e, f, g, h, i)
    ONCHIP_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
    ONCHIP_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
    ONCHIP_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
#undef ONCHIP_FIELDS
    return text + "}";
  }
}

template <typename Config>
std::string function_code(const Config& config) {
  function::Kind kind;
  if constexpr (requires { config.score; }) kind = config.score.function;
  if constexpr (requires { config.function; }) kind = config.function;
  return kind.code == 0 ? "" : function::program_of(kind).code;
}

}  // namespace

KernelSource source_of(const KernelConfig& config) {
  return std::visit(
      []<typename Config>(const Config& known) {
        constexpr KernelId kId = Config::kKernel;
        const char* file = kId.file;
        if constexpr (requires { known.file(); }) file = known.file();
        KernelSource source{.entry = std::string("onchip_") + kId.name,
                            .text = function_code(known) + "#define ONCHIP_CONFIG " + initialiser(known) +
                                    "\n#include \"" + file + "\"\n",
                            .most_shared = kId.most_shared};
        if constexpr (requires { known.shared_bytes(); }) source.shared_bytes = known.shared_bytes();
        if constexpr (requires { known.cluster_ctas(); }) source.cluster = known.cluster_ctas();
        return source;
      },
      config);
}

}  // namespace onchip::cuda
