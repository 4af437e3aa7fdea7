package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
)

// Version is the highest protocol version that this code speaks. A listener
// answers with the lower of its own and the dialler's.
const Version = 1

// A line starts with a word that tells who sent it, so that an echo server is
// not taken for a listener.
const (
	DiallerWord  = "VERBLINE "
	ListenerWord = "verbline "
)

// MaxLine bounds the JSON of one line.
const MaxLine = 8 << 10

// ErrNotVerbline means that the peer's bytes are not a handshake line.
var ErrNotVerbline = errors.New("not a verbline handshake")

// A Line is one step of the handshake: exactly one of its fields is set. A
// receiver ignores fields that it does not know, at any depth.
type Line struct {
	Hello   *Hello   `json:"hello,omitempty"`
	Offer   *Offer   `json:"offer,omitempty"`
	Pair    *Pair    `json:"pair,omitempty"`
	Ready   *Ready   `json:"ready,omitempty"`
	Verdict *Verdict `json:"verdict,omitempty"`
}

// Terms are what each side states about itself.
type Terms struct {
	Version  int      `json:"version"`
	Features Features `json:"features,omitempty"`
	Window   int      `json:"window"`
	Strict   bool     `json:"strict,omitempty"` // It never carries payload over TCP.

	MaxMessage int64 `json:"max_message,omitempty"` // It takes no longer body.

	// PathTimeout is in milliseconds, and 0 if the side has not chosen one.
	PathTimeout int64 `json:"path_timeout,omitempty"`

	// Rails is the most that a message connection may stripe over, and 0 if the side has not chosen.
	Rails int `json:"rails,omitempty"`
}

// The kinds of connection.
const (
	KindStream   = "stream"
	KindMessages = "messages"
)

// NotAStream is what a listener for messages tells a client that sent no hello.
const NotAStream = "verbline: this port takes messages, not a stream\r\n"

// A Hello opens the handshake.
type Hello struct {
	Terms
	Kind        string         `json:"kind"`
	From        netip.AddrPort `json:"from"` // This is the dialler's address as it sees it.
	BypassProxy bool           `json:"bypass_proxy,omitempty"`

	// Later asks to begin on the TCP link, for the given reason, with no attempt at RDMA.
	Later *Reason `json:"later,omitempty"`
}

// An Offer answers a hello with the ways to reach the listener over RDMA. One
// that carries a refusal ends the handshake.
type Offer struct {
	Terms
	Kind         string     `json:"kind,omitempty"` // It is left out for KindStream.
	Refusal      *Reason    `json:"refusal,omitempty"`
	Token        []byte     `json:"token,omitempty"`
	Endpoints    []Endpoint `json:"endpoints,omitempty"`
	Sites        []Site     `json:"sites,omitempty"`
	TrafficClass uint8      `json:"traffic_class,omitempty"`

	// Ports is set if the listener has several, and needs [Rails]. Of ports that are as good
	// and as loaded, a dialler takes the first from FirstPort on.
	Ports     []Port `json:"ports,omitempty"`
	FirstPort int    `json:"first_port,omitempty"`
}

// A Port is one of a listener's ports.
type Port struct {
	Name       string `json:"name"`
	InfiniBand bool   `json:"infiniband,omitempty"`
	Rate       int64  `json:"rate,omitempty"` // It is in Mb/s, and 0 if unknown.
	Load       int    `json:"load,omitempty"` // It counts the queue pairs that the port has, or is about to.

	// These are indices into the offer's lists.
	Endpoints []int `json:"endpoints,omitempty"`
	Sites     []int `json:"sites,omitempty"`
}

// An Endpoint is an address where rdma_cm listens.
type Endpoint struct {
	Addr  netip.AddrPort `json:"addr"`
	MTU   int            `json:"mtu"`
	IWARP bool           `json:"iwarp,omitempty"`
}

// A Site is a port that can be reached without rdma_cm.
type Site struct {
	LID      uint16     `json:"lid"`
	GID      netip.Addr `json:"gid"`
	Ethernet bool       `json:"ethernet,omitempty"`
	MTU      int        `json:"mtu"`
	PKeys    []uint16   `json:"pkeys"`

	GlobalRoute  bool  `json:"global_route,omitempty"`
	ServiceLevel uint8 `json:"service_level,omitempty"`
}

// An Identity names a queue pair at a site.
type Identity struct {
	Site  Site   `json:"site"`
	QP    uint32 `json:"qp"`
	PSN   uint32 `json:"psn"`
	Reads uint8  `json:"reads"`
}

// A Pair asks the listener to connect a queue pair by hand.
type Pair struct {
	Token    []byte   `json:"token"`
	Site     int      `json:"site"` // This is an index into the offer's sites.
	Identity Identity `json:"identity"`

	// GID, with a Site of -1, asks for the RoCE port that has an endpoint's address. It
	// needs [MorePairs].
	GID netip.Addr `json:"gid,omitzero"`
}

// Ready says that the listener's queue pair can take the proof.
type Ready struct {
	Identity *Identity `json:"identity,omitempty"` // It is set in answer to a Pair.
}

// A Verdict is each side's last line of a round. Without a refusal it is a yes.
type Verdict struct {
	Refusal *Reason `json:"refusal,omitempty"`

	// More goes with a refusal, and needs [Rails]. If the dialler sets it, and the listener
	// sets it too or says yes, an offer with a new token follows.
	More bool `json:"more,omitempty"`

	Contact *Contact `json:"contact,omitempty"` // A yes has it, with [Tethers].
}

// Encode returns l as a line that starts with word: the word, the length of the
// JSON in four hexadecimal digits, a space, the JSON, and CRLF.
func (l *Line) Encode(word string) ([]byte, error) {
	body, err := l.marshal()
	if err != nil {
		return nil, err
	}
	if len(body) > MaxLine {
		return nil, fmt.Errorf("a handshake line of %d bytes is over the limit of %d", len(body), MaxLine)
	}
	return fmt.Appendf(make([]byte, 0, len(word)+lengthSize+len(body)+2), "%s%04x %s\r\n", word, len(body), body), nil
}

// ReadWord reads from r until it has seen word or a byte that differs from it,
// and returns the bytes it took. In the second case the error is ErrNotVerbline.
func ReadWord(r io.Reader, word string) ([]byte, error) { return readHead(r, word, 0) }

// lengthSize covers a line's four digits, and the space after them.
const lengthSize = 5

// readHead is ReadWord that also takes the given number of bytes after the word.
func readHead(r io.Reader, word string, more int) ([]byte, error) {
	seen := make([]byte, 0, len(word)+more)
	for len(seen) < cap(seen) {
		n, err := r.Read(seen[len(seen):cap(seen)])
		seen = seen[:len(seen)+n]
		if inWord := min(len(seen), len(word)); string(seen[:inWord]) != word[:inWord] {
			return seen, ErrNotVerbline
		}
		if err != nil && len(seen) < cap(seen) {
			return seen, err
		}
	}
	return seen, nil
}

// ReadLine reads one line that starts with word, and not a byte beyond it.
func ReadLine(r io.Reader, word string) (*Line, error) {
	head, err := readHead(r, word, lengthSize)
	if err != nil {
		return nil, err
	}
	digits := head[len(word):]
	n, err := strconv.ParseUint(string(digits[:4]), 16, 16)
	if err != nil || n > MaxLine || digits[4] != ' ' {
		return nil, fmt.Errorf("%w: a length of %q", ErrNotVerbline, digits)
	}
	body := make([]byte, n+2)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	body, ended := bytes.CutSuffix(body, []byte("\r\n"))
	if !ended {
		return nil, fmt.Errorf("%w: a line that does not end where it should", ErrNotVerbline)
	}
	line, err := unmarshal(body)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotVerbline, err)
	}
	return line, nil
}

// TokenSize is the length of an offer's token.
const TokenSize = 16

// AppendRequest appends the private data of an rdma_cm connect request.
func AppendRequest(b, token []byte, mtu int) []byte {
	return order.AppendUint16(append(b, token...), uint16(mtu))
}

// ParseRequest decodes private data, which may have been padded.
func ParseRequest(data []byte) (token [TokenSize]byte, mtu int, ok bool) {
	if len(data) < TokenSize+2 {
		return token, 0, false
	}
	return [TokenSize]byte(data), int(order.Uint16(data[TokenSize:])), true
}
