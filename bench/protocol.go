package bench

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"
)

// The control protocol shares its streams with the data, so a run on streams
// needs no more of them than it measures. docs/benchmarks.md describes it.
//
// version changes only if an older peer would misunderstand: it covers these
// messages, each benchmark's traffic, and the pattern of checked data.
const version = "1"

// The greetings differ so that an echo server is not taken for a listener.
const (
	clientGreeting   = "bench-client "
	listenerGreeting = "bench-listener "
)

const maxMessage = 1 << 20

var errNotBenchmark = errors.New("the peer is not a verbline benchmark")

// A message has exactly one field set. Unknown fields are ignored, except in a plan.
type message struct {
	Join   *join       `json:"join,omitempty"`
	Start  *start      `json:"start,omitempty"`
	Attach *attach     `json:"attach,omitempty"`
	Verbs  *verbsOffer `json:"verbs,omitempty"`
	Invite *invite     `json:"invite,omitempty"`
	Handle []byte      `json:"handle,omitempty"`
	Round  *round      `json:"round,omitempty"`
	Report *report     `json:"report,omitempty"`
	Result *result     `json:"result,omitempty"`
	Done   bool        `json:"done,omitempty"`
	Error  string      `json:"error,omitempty"`
}

// A join asks the listener for a place in a run.
type join struct {
	Plan json.RawMessage `json:"plan"`
	Port uint16          `json:"port,omitempty"` // Higher ranks can dial this one here.
}

// A start answers a join once all ranks have come.
type start struct {
	Run       string           `json:"run"`
	Rank      int              `json:"rank"`
	Addresses []netip.AddrPort `json:"addresses"` // The index is the rank. The listener's is empty.
}

// An attach opens a further connection of a run, to a lower rank.
type attach struct {
	Run  string `json:"run"`
	Rank int    `json:"rank"`
	Lane int    `json:"lane"`
}

// An invite asks the higher rank of a link to dial a message connection, and to
// send the token on it. That rank returns the invite once it has.
type invite struct {
	Port  uint16 `json:"port"`
	Token string `json:"token"`
}

// A round tells every rank to iterate, and then to report.
type round struct {
	Size       int `json:"size"`
	Warmup     int `json:"warmup"`
	Iterations int `json:"iterations"`
}

// A report is one rank's account of a round, or the sum of several.
type report struct {
	Clocks  int           `json:"clocks"` // This many ranks timed it. The next three fields are their sums.
	Mean    float64       `json:"mean_ns"`
	Median  float64       `json:"median_ns"`
	P99     float64       `json:"p99_ns"`
	Elapsed time.Duration `json:"elapsed_ns"` // This is the longest of any rank, and includes barriers.

	Counters    Counters `json:"counters"`
	Allocations int64    `json:"allocations"` // This is the most in any one process.

	// These describe the connections as they are after the round.
	OnTCP     int    `json:"on_tcp"`
	OnRDMA    int    `json:"on_rdma,omitempty"`
	OnShared  int    `json:"on_shm,omitempty"`
	Failovers int64  `json:"failovers"` // It counts from when they were made.
	Fallback  string `json:"fallback,omitempty"`

	Corrupt string `json:"corrupt,omitempty"`
}

// A result gives every rank the outcome for one size.
type result struct {
	Round    round  `json:"round"`
	Total    report `json:"total"`
	Failover bool   `json:"failover,omitempty"`
}

func writeGreeting(w io.Writer, greeting string) error {
	_, err := io.WriteString(w, greeting+version+"\r\n")
	return err
}

// readGreeting returns the peer's version. It reads no byte beyond the line, nor
// beyond the first that is wrong.
func readGreeting(r io.Reader, greeting string) (string, error) {
	var line string
	for b := make([]byte, 1); !strings.HasSuffix(line, "\r\n"); {
		if _, err := io.ReadFull(r, b); err != nil {
			return "", err
		}
		line += string(b)
		if n := min(len(line), len(greeting)); line[:n] != greeting[:n] || len(line) > len(greeting)+16 {
			return "", errNotBenchmark
		}
	}
	return strings.TrimSpace(line[len(greeting):]), nil
}

func versionError(theirs string) error {
	return fmt.Errorf("the peer speaks version %q of the benchmark protocol, and this end %q: use one release of verbline on both",
		theirs, version)
}

func writeMessage(w io.Writer, m message) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// readMessage returns the peer's Error as an error.
func readMessage(r io.Reader) (m message, err error) {
	var head [4]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return m, err
	}
	length := binary.BigEndian.Uint32(head[:])
	if length > maxMessage {
		return m, errOutOfStep
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return m, err
	}
	if json.Unmarshal(body, &m) != nil {
		return m, errOutOfStep
	}
	if m.Error != "" {
		return m, errors.New(m.Error)
	}
	return m, nil
}

var errOutOfStep = errors.New("the peer sent something that the benchmark protocol does not allow here")
