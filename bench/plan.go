package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/size"
)

// An API is what a benchmark moves its data with.
type API string

// The APIs.
const (
	// Stream is a net.Conn from package conn.
	Stream API = "stream"

	// Messages is a conn.MessageConn, with plain slices at both ends.
	Messages API = "messages"

	// Buffers is a conn.MessageConn, with registered buffers that each stay with
	// one connection.
	Buffers API = "buffers"

	// Verbs is the baseline: a bare queue pair between registered buffers, with
	// no copy, framing or flow control. It serves pingpong and bw, on the device
	// that the stream to the listener uses.
	Verbs API = "verbs"
)

// A Plan says what to measure. Only Benchmark is required.
//
// Its JSON is part of the control protocol. A listener refuses a field that it
// does not know, so a new one must be left out when it is zero.
type Plan struct {
	Benchmark string `json:"benchmark"` // Benchmark is the Name of one of Benchmarks.
	API       API    `json:"api"`       // API is one of that benchmark's APIs; the first by default.

	MinSize int `json:"min_size"` // MinSize is the first message size, in bytes.
	MaxSize int `json:"max_size"` // The size doubles for as long as it fits in MaxSize.

	// Iterations is how many iterations are timed. Zero chooses by size.
	Iterations int `json:"iterations,omitempty"`

	// Warmup is how many untimed iterations come first. Zero chooses by size, and a
	// negative value means none.
	Warmup int `json:"warmup,omitempty"`

	// TimeLimit cuts both counts so that a size takes about this long. Zero means
	// a second, or no limit if Iterations is set. Negative means no limit.
	TimeLimit time.Duration `json:"time_limit_ns"`

	// Timeout is how long a rank waits without progress; 30 s by default.
	Timeout time.Duration `json:"timeout_ns"`

	// Window is OSU's "window size": the number of messages in one iteration of bw,
	// bibw or rate, or of pieces in one batch of get-bw or put-bw. It is 64 by default.
	Window int `json:"window"`

	// Scattered shuffles the pieces of a batch at both ends, so that each is a request of
	// its own. Otherwise they lie in order, and the library merges them.
	Scattered bool `json:"scattered,omitempty"`

	// Connections is how many connections rate uses; 16 by default.
	Connections int `json:"connections"`

	// Ranks is how many ranks a collective has, the listener included; 2 by default.
	Ranks int `json:"ranks"`

	// Check fills the messages with a pattern, and fails the run if it arrives wrong.
	Check bool `json:"check,omitempty"`

	// VerbsSpin is conn.Config's Spin for both ends of the Verbs API, which has no
	// Transport to take it from.
	VerbsSpin time.Duration `json:"verbs_spin_ns,omitempty"`

	// VerbsTrafficClass is conn.Config's TrafficClass for both ends of the Verbs API.
	VerbsTrafficClass uint8 `json:"verbs_traffic_class,omitempty"`
}

// These bound what a client can make a listener allocate.
const (
	maxBuffers     = 1 << 30
	maxRanks       = 4096
	maxConnections = 10000
)

// maxPieces bounds the segments of a batch, which a client keeps in memory.
const maxPieces = 1 << 20

// WithDefaults returns the plan as it will run, or says what is wrong with it.
func (p Plan) WithDefaults() (Plan, error) {
	b, err := find(p.Benchmark)
	if err != nil {
		return p, err
	}
	p.API = cmp.Or(p.API, b.APIs[0])
	p.MinSize = cmp.Or(p.MinSize, b.unit)
	p.Timeout = cmp.Or(p.Timeout, 30*time.Second)
	p.Window = cmp.Or(p.Window, b.window)
	p.MaxSize = cmp.Or(p.MaxSize, max(b.defaultMaxSize(p.Window), p.MinSize))
	p.Connections = cmp.Or(p.Connections, b.connections)
	p.Ranks = cmp.Or(p.Ranks, 2)
	if p.TimeLimit == 0 && p.Iterations == 0 {
		p.TimeLimit = time.Second
	}
	return p, p.validate(b)
}

// defaultMaxSize keeps a batch of many pieces within the memory that the default one takes.
func (b *Benchmark) defaultMaxSize(window int) int {
	most := b.maxSize
	for b.Batched && most > 1 && window > b.window*b.maxSize/most {
		most /= 2
	}
	return most
}

func (p Plan) validate(b *Benchmark) error {
	switch {
	case !slices.Contains(b.APIs, p.API):
		return fmt.Errorf("%q is not an API of %s, which runs on %v", p.API, b.Name, b.APIs)
	case p.MinSize < 1 || p.MinSize > p.MaxSize:
		return fmt.Errorf("there are no sizes from %d to %d bytes", p.MinSize, p.MaxSize)
	case p.MinSize%b.unit != 0:
		return fmt.Errorf("the sizes of %s must be multiples of %d bytes", b.Name, b.unit)
	case b.fixedSize && p.MaxSize != b.unit:
		return fmt.Errorf("the only size of %s is %d bytes", b.Name, b.unit)
	case p.Iterations < 0:
		return errors.New("the number of iterations must be positive")
	case p.Timeout < time.Millisecond:
		return errors.New("the timeout must be 1ms or more")
	case p.Window < 1:
		return errors.New("the window must be positive")
	case p.Window > 1 && !b.Bandwidth:
		return fmt.Errorf("%s has no window", b.Name)
	case p.Scattered && !b.Batched:
		return fmt.Errorf("%s has no pieces to scatter", b.Name)
	case b.Batched && p.Window > maxPieces:
		return fmt.Errorf("the window of %s must not exceed %d", b.Name, maxPieces)
	case b.Batched && p.MaxSize > maxBuffers/p.Window:
		return fmt.Errorf("the largest size, times the window of %d, must not exceed %s", p.Window, size.Format(maxBuffers))
	case p.Connections < 1 || p.Connections > maxConnections:
		return fmt.Errorf("there must be 1 to %d connections", maxConnections)
	case p.Connections > 1 && b.connections == 1:
		return fmt.Errorf("%s uses one connection between two ranks", b.Name)
	case p.Ranks < 2 || p.Ranks > maxRanks:
		return fmt.Errorf("there must be 2 to %d ranks", maxRanks)
	case p.Ranks > 2 && !b.Collective:
		return fmt.Errorf("%s runs between two ranks", b.Name)
	case p.MaxSize > maxBuffers/p.Connections:
		return fmt.Errorf("the largest size, times the number of connections, must not exceed %s", size.Format(maxBuffers))
	case p.API == Buffers && p.MaxSize > maxBuffers/(p.Ranks-1):
		return fmt.Errorf("with buffers, the largest size, times a rank's %d peers, must not exceed %s", p.Ranks-1, size.Format(maxBuffers))
	}
	return nil
}

// roundFor returns the round for one size, before any time limit.
func (p Plan) roundFor(b *Benchmark, size int) round {
	const large = 8 << 10
	r := round{Size: size, Warmup: b.warmup, Iterations: b.iterations}
	if size > large {
		r.Warmup, r.Iterations = max(b.warmup/10, 2), max(b.iterations/10, 20)
	}
	r.Warmup = max(cmp.Or(p.Warmup, r.Warmup), 0)
	r.Iterations = cmp.Or(p.Iterations, r.Iterations)
	return r
}
