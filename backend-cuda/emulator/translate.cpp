// Turns CubeCL's CUDA C++ into C++ for the host. Statements stay as they are, except that each
// access to an array is checked and integer division cannot trap.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "emulator.h"

using std::string;

namespace {

constexpr size_t NONE = string::npos;

bool is_in_name(char c) { return isalnum(c) || c == '_'; }
bool has(const string &text, const char *part) { return text.find(part) != NONE; }

std::vector<string> split(const string &text, const char *separator) {
  std::vector<string> parts;
  for (size_t start = 0, end = 0; end != NONE; start = end + strlen(separator)) {
    end = text.find(separator, start);
    parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

// CubeCL declares its vector types in a random order, which would defeat the cache.
string with_sorted_types(const string &head) {
  auto parts = split(head, "\nstruct ");
  std::sort(parts.begin() + 1, parts.end());
  string sorted = parts[0];
  for (size_t i = 1; i < parts.size(); i++) sorted += "\nstruct " + parts[i];
  return sorted;
}

class Translator {
 public:
  explicit Translator(Kernel &kernel) : kernel(kernel) {}

  // Gives a declaration that takes the parameter from the launch's arguments.
  string parameter(string declared, size_t position) {
    declared.erase(declared.find_last_not_of(" \n") + 1);
    if (has(declared, "__grid_constant__"))
      return format("const info_st &info = *(info_st *)arguments[%zu];\n", position) +
             format("static_assert(8 * %zu + sizeof info <= 4096, \"over 4096 bytes of parameters\");\n", position);
    string name = declared.substr(declared.rfind(' ') + 1), type = declared.substr(0, declared.find('*') + 1);
    regions[name] = kernel.buffers++;
    return type + name + format(" = *(%s *)arguments[%zu];\n", type.c_str(), position);
  }

  string statement(const string &line) {
    size_t offset;
    char type[64], name[64], a[64], b[64], sign, end;
    const char *text = line.c_str();
    if (sscanf(text, "extern __shared__ __align__(%zu)", &offset) == 1) {
      kernel.shared_alignment = std::max(kernel.shared_alignment, offset);
      return "";
    }
    if (sscanf(text, "// Shared array size: %*u, %zu", &shared_bytes) == 1) return "";
    if (sscanf(text, "// Shared value size: %zu", &shared_bytes) == 1) return "";
    if (has(line, "dynamic_shared_mem[")) {
      sscanf(text, "%63s %c%63s = %*[^[][%zu", type, &sign, name, &offset);
      int region = regions[name] = kernel.buffers + kernel.shared.size();
      kernel.shared.push_back({offset, shared_bytes});
      return format("%s %c%s = %s(%s *)emulator_regions[%d].start;", type, sign, name, sign == '&' ? "*" : "", type, region);
    }
    kernel.cooperates |= has(line, "_sync");

    size_t equals = line.find(" = ");
    if (equals != NONE && sscanf(text + equals, " = %63[a-z0-9_] %c %63[a-z0-9_]%c", a, &sign, b, &end) == 4 && end == ';')
      if (sign == '/' || sign == '%')
        return line.substr(0, equals) + format(" = emulator_%s(%s, %s);", sign == '/' ? "quotient" : "remainder", a, b);

    int region = -1;
    // `T l_arr_0[4];` declares an array, and any other bracket indexes one.
    bool declares_array = equals == NONE || has(line, "] = {");
    string checked = with_checks(line, declares_array, region);
    if (region >= 0 && has(line, "_matrix_sync(")) checked.insert(checked.find('(') + 1, format("%d, ", region));
    // A pointer made from a region, by a cast or an offset, keeps its bounds.
    if (size_t star = line.find(" *"); region >= 0 && equals != NONE && star < equals)
      regions[line.substr(star + 2, equals - star - 2)] = region;
    return checked;
  }

 private:
  // Also gives the region that `text` names last.
  string with_checks(const string &text, bool declares_array, int &region) {
    string checked;
    for (size_t at = 0; at < text.size();) {
      size_t start = at;
      while (at < text.size() && is_in_name(text[at])) at++;
      if (at == start) {
        checked += text[at++];
        continue;
      }
      string name = text.substr(start, at - start);
      auto found = regions.find(name);
      if (found != regions.end()) region = found->second;
      bool is_local = !declares_array && (name.starts_with("l_arr_") || name.starts_with("arrays_"));
      if (text[at] != '[' || !(is_local || found != regions.end())) {
        checked += name;
        continue;
      }
      size_t close = at;
      for (int depth = 1; depth > 0 && ++close < text.size();) depth += (text[close] == '[') - (text[close] == ']');
      string index = text.substr(at + 1, close - at - 1);
      at = close + 1;
      const char *access = start > 0 && text[start - 1] == '&' ? "atomic" : text.compare(at, 3, " = ") ? "read" : "write";
      checked += is_local ? "LOCAL_AT(" + name + ", " : format("AT(%d, %s, %s, ", region, name.c_str(), access);
      checked += index + ")";
    }
    return checked;
  }

  Kernel &kernel;
  std::map<string, int> regions;
  size_t shared_bytes = 0;
};

}  // namespace

bool translate(const string &source, Kernel &kernel) {
  size_t signature = source.find("extern \"C\" __global__"), body = source.find("\n) {\n", signature);
  char name[256];
  int length = 0;
  if (body == NONE) return false;
  sscanf(&source[signature], "extern \"C\" __global__ void __launch_bounds__(%zu) %255[A-Za-z0-9_] (%n", &kernel.most_threads, name, &length);
  if (length == 0) return false;
  kernel.name = name;
  kernel.lines = split(source.substr(body + 5), "\n");

  Translator translator(kernel);
  string &text = kernel.translation;
  text = with_sorted_types(source.substr(0, signature));
  text += "extern \"C\" void entry(void **arguments, uint3 threadIdx) {\n";
  size_t position = 0;
  for (const string &declared : split(source.substr(signature + length, body - signature - length), ", "))
    if (declared.find_first_not_of(" \n") != NONE) text += translator.parameter(declared, position++);
  text += "#line 1\n";
  for (const string &line : kernel.lines) text += translator.statement(line) + "\n";
  return true;
}
