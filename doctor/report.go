package doctor

import (
	"fmt"
	"slices"
	"strings"
)

// A Report is the outcome of [Run]. Later versions may add fields, checks and
// causes, and may reword any text.
type Report struct {
	// OK says that checked data crossed an RDMA device of this host, and that
	// the path to the peer, if one was given, was proved both ways.
	OK bool `json:"ok"`

	// Findings are in the order of the checks, so the first that failed is the
	// one to fix first. At least one has failed if OK is false, and none otherwise.
	Findings []Finding `json:"findings"`
}

// A Finding is the outcome of one check on one subject.
type Finding struct {
	Check    string   `json:"check"`              // Check names the check, such as "ports".
	Subject  string   `json:"subject,omitempty"`  // Subject is a device, a port such as "rxe0:1", a file or the peer.
	Status   Status   `json:"status"`             // Status says how the check went.
	Cause    string   `json:"cause,omitempty"`    // Cause names the cause of a warning or a failure, such as "port_down".
	Summary  string   `json:"summary"`            // Summary says what was found, for a person to read.
	Remedies []Remedy `json:"remedies,omitempty"` // Remedies say what to do. A warning or a failure has at least one.
}

// A Status says how a check went.
type Status string

// The statuses.
const (
	Passed  Status = "ok"      // Nothing is wrong.
	Warning Status = "warning" // Something is wrong that does not by itself stop RDMA.
	Failed  Status = "failed"  // Something stops RDMA from working.
	Skipped Status = "skipped" // An earlier failure leaves nothing to check.
)

// A Remedy is what to do about a finding, for one way of running a program.
type Remedy struct {
	Where string `json:"where"` // Where is "shell", "systemd", "docker" or "kubernetes".
	Text  string `json:"text"`  // Text says what to do there, and may have several lines.
}

// String returns the report as "verbline doctor" prints it.
func (r Report) String() string {
	var text strings.Builder
	for i, f := range r.Findings {
		summary := f.Summary
		if f.Subject != "" {
			summary = f.Subject + ": " + summary
		}
		if f.Cause != "" {
			summary += " [" + f.Cause + "]"
		}
		fmt.Fprintf(&text, "%-8s %-12s %s\n", f.Status, f.Check, summary)
		// A run of findings with the same remedies has them once, at its end.
		if i+1 < len(r.Findings) && slices.Equal(f.Remedies, r.Findings[i+1].Remedies) {
			continue
		}
		for _, remedy := range f.Remedies {
			label := remedy.Where + ":"
			for line := range strings.SplitSeq(remedy.Text, "\n") {
				fmt.Fprintf(&text, "%11s%-12s %s\n", "", label, line)
				label = ""
			}
		}
	}
	if r.OK {
		return text.String() + "\nRDMA works.\n"
	}
	return text.String() + "\nRDMA does not work. Start with the first failure.\n"
}
