#pragma once

#include <string_view>

namespace shardwise::report {

// Every rule is scoped, and the first two undo the host's, since a notebook puts the page in its
// own.
constexpr std::string_view kStyle = R"(
.sw-plan,.sw-plan :where(div,p,h1,h2,span,b,table,thead,tbody,tr,th,td,figure,figcaption,
 details,summary){
 all:revert;box-sizing:border-box}
.sw-plan :is(table,thead,tbody,tr,th,td){background:none!important;color:inherit;font:inherit}
.sw-plan{max-width:1140px;margin:0 auto;padding:20px 24px;background:#fff;color:#1d2433;
 font:13px/1.4 system-ui,"Segoe UI",Roboto,"Helvetica Neue",Arial,sans-serif;text-align:left;
 overflow-wrap:anywhere}
.sw-plan h1{margin:0 0 12px;font-size:20px;font-weight:600}
.sw-plan h1 span{margin-left:8px;font-size:14px;font-weight:400}
.sw-plan h2{margin:22px 0 6px;font-size:15px;font-weight:600}
.sw-plan h2 span{margin-left:8px;font-size:12px;font-weight:400}
.sw-plan summary{margin:4px 0;cursor:pointer}
.sw-plan p{margin:4px 0}
.sw-plan .sw-note{color:#5d6678}
.sw-plan .sw-code{font:12px/1.5 ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace}
.sw-plan .sw-cards{display:grid;gap:10px;grid-template-columns:repeat(auto-fit,minmax(220px,1fr))}
.sw-plan .sw-cards>div{padding:9px 14px;border-radius:8px;background:#f3f5f9}
.sw-plan .sw-cards b{display:block;font-size:24px;font-weight:600}
.sw-plan .sw-verdict{margin:10px 0;padding:9px 14px;border-radius:8px;font-size:15px}
.sw-plan .sw-fits{background:#e2f4ea;color:#14532d}
.sw-plan .sw-over{background:#fde7e7;color:#8f1d1d}
.sw-plan .sw-parts{display:flex;gap:2px;height:16px}
.sw-plan .sw-part0{background:#4f6fb0}
.sw-plan .sw-part1{background:#a9bce0}
.sw-plan .sw-part2{background:#b9792a}
.sw-plan .sw-part3{background:#f5cf94}
.sw-plan .sw-scroll{overflow-x:auto}
.sw-plan table{width:100%;min-width:720px;margin:0;border:0;border-collapse:collapse;
 table-layout:auto}
.sw-plan table :is(th,td){padding:4px 14px 4px 0;border:0;border-bottom:1px solid #e6e9f0;
 text-align:left;vertical-align:baseline}
.sw-plan table th{color:#5d6678;font-size:12px;white-space:nowrap}
.sw-plan table .sw-number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.sw-plan table .sw-word{white-space:nowrap}
.sw-plan table .sw-share{width:84px;min-width:84px}
.sw-plan .sw-bar{display:inline-block;min-width:1px;height:9px;border-radius:2px}
.sw-plan .sw-key{display:inline-block;width:10px;height:10px;margin:0 5px 0 14px;border-radius:2px}
.sw-plan .sw-input,.sw-plan .sw-donated{background:#8fa8d6;fill:#8fa8d6}
.sw-plan .sw-output{background:#6cbf9f;fill:#6cbf9f}
.sw-plan .sw-temporary{background:#f0b45c;fill:#f0b45c}
.sw-plan .sw-spare{background:#eceff4;fill:#f3f5f9}
.sw-plan .sw-exchange{background:#c8587a;fill:#c8587a}
.sw-plan svg{display:block;width:100%;height:auto}
.sw-plan svg text{fill:#5d6678;font-size:11px}
.sw-plan .sw-rule{stroke:#1d2433;stroke-opacity:.1}
.sw-plan .sw-peak{stroke:#1d2433;stroke-dasharray:3 3}
.sw-plan .sw-limit{stroke:#b42318;stroke-width:1.5}
.sw-plan svg .sw-limit-label text{fill:#b42318;font-weight:600}
.sw-plan .sw-layouts{display:grid;gap:10px;
 grid-template-columns:repeat(auto-fill,minmax(250px,1fr))}
.sw-plan figure{margin:0;padding:9px 12px;border:1px solid #e6e9f0;border-radius:8px}
.sw-plan figcaption{margin-top:6px;font-size:12px}
.sw-plan figure svg text{font-size:9px;text-anchor:middle}
.sw-plan figure svg .sw-end{text-anchor:end}
.sw-plan figure svg .sw-device{fill:#1d2433}
.sw-plan .sw-even{fill:#b4c6e7}
.sw-plan .sw-odd{fill:#d7e1f3}
.sw-plan .sw-whole{fill:#e3e6ec}
.sw-plan .sw-empty{fill:none;stroke:#c8587a;stroke-width:.7;stroke-dasharray:2 2}
.sw-plan .sw-dots{stroke:#5d6678;stroke-width:2;stroke-linecap:round;stroke-dasharray:0 4}
)";

// What the page of a pipeline needs beside that.
constexpr std::string_view kScheduleStyle = R"(
.sw-plan .sw-forward{background:#8fa8d6;fill:#8fa8d6}
.sw-plan .sw-backward{background:#6cbf9f;fill:#6cbf9f}
.sw-plan .sw-both{background:#b49ddb;fill:#b49ddb}
.sw-plan .sw-weights{background:#f0b45c;fill:#f0b45c}
.sw-plan .sw-other{background:#8a93a5;fill:#8a93a5}
.sw-plan svg .sw-tasks text{fill:#1d2433;text-anchor:middle;pointer-events:none}
)";

}  // namespace shardwise::report
