#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace shardwise::formats {

using Json = nlohmann::json;

// Parses the JSON object that is the `part` ("header", "index") of the file at `path`. FormatError
// if it is anything else, repeats a key, or passes one of the limits. A UTF-8 BOM is skipped.
Json parse_object(const std::string& text, std::string_view path, std::string_view part);

// A name or path, for a message: quoted, escaped, valid UTF-8 and of bounded length.
std::string in_quotes(std::string_view text);

}  // namespace shardwise::formats
