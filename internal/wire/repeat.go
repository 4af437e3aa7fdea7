package wire

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"slices"
	"sync/atomic"
)

// JSON is the largest part of what a lazy connection costs, and its two lines hardly
// change: the hellos of a fleet differ only in the dialler's address, and the offers that
// refuse them not at all. So the latest of each is kept, in both directions.
var encoded, decoded patterns

type patterns struct{ hello, offer atomic.Pointer[pattern] }

// A pattern is a line that is likely to come again. Nothing changes it once it is made.
type pattern struct {
	line          *Line
	before, after []byte // A hello's address lies between these two parts of its JSON.
}

// of returns where to keep l, or nil if it is not a line that repeats.
func (p *patterns) of(l *Line) *atomic.Pointer[pattern] {
	switch h, o := l.Hello, l.Offer; {
	case h != nil && *l == Line{Hello: h} && isPlain(h.From):
		return &p.hello
	case o != nil && *l == Line{Offer: o} && o.Refusal != nil && len(o.Token)+len(o.Endpoints)+len(o.Sites)+len(o.Ports) == 0 && o.FirstPort == 0:
		return &p.offer
	}
	return nil
}

// isPlain reports whether addr looks the same in JSON as outside it.
func isPlain(addr netip.AddrPort) bool { return addr.IsValid() && addr.Addr().Zone() == "" }

// remember keeps l, whose JSON is body, if it is a line that repeats.
func (p *patterns) remember(l *Line, body []byte) {
	kept, made := p.of(l), pattern{before: body}
	if kept == nil {
		return
	}
	if l.Hello != nil {
		const key = `"from":"`
		from := l.Hello.From.String()
		at := bytes.Index(body, []byte(key+from+`"`))
		if at < 0 {
			return
		}
		made.before, made.after = body[:at+len(key)], body[at+len(key)+len(from):]
	}
	made.line = l.clone()
	kept.Store(&made)
}

// clone copies a line that repeats.
func (l *Line) clone() *Line {
	if l.Hello != nil {
		hello := *l.Hello
		hello.Later = hello.Later.clone()
		return &Line{Hello: &hello}
	}
	offer := *l.Offer
	offer.Refusal = offer.Refusal.clone()
	return &Line{Offer: &offer}
}

func (r *Reason) clone() *Reason {
	if r == nil {
		return nil
	}
	same := *r
	return &same
}

func (r *Reason) equal(other *Reason) bool {
	return r == other || r != nil && other != nil && *r == *other
}

// encode returns the JSON of l, which is of the pattern's kind, or nil if l does not fit.
func (p *pattern) encode(l *Line) []byte {
	if h, like := l.Hello, p.line.Hello; h != nil {
		if h.Terms != like.Terms || h.Kind != like.Kind || h.BypassProxy != like.BypassProxy || !h.Later.equal(like.Later) {
			return nil
		}
		return slices.Concat(p.before, h.From.AppendTo(make([]byte, 0, 64)), p.after)
	}
	if o, like := l.Offer, p.line.Offer; o.Terms != like.Terms || o.Kind != like.Kind || o.TrafficClass != like.TrafficClass || !o.Refusal.equal(like.Refusal) {
		return nil
	}
	return p.before
}

// decode returns the line in body, or nil if that does not fit the pattern.
func (p *pattern) decode(body []byte) *Line {
	if p == nil {
		return nil
	}
	rest, starts := bytes.CutPrefix(body, p.before)
	between, ends := bytes.CutSuffix(rest, p.after)
	if !starts || !ends {
		return nil
	}
	if p.line.Hello == nil {
		if len(between) > 0 {
			return nil
		}
		return p.line.clone()
	}
	from, err := netip.ParseAddrPort(string(between))
	if err != nil || !isPlain(from) {
		return nil
	}
	line := p.line.clone()
	line.Hello.From = from
	return line
}

// These are the three lines that end most handshakes.
const readyJSON, yesJSON = `{"ready":{}}`, `{"verdict":{}}`

// marshal returns l's JSON, which the caller must not change.
func (l *Line) marshal() ([]byte, error) {
	switch r, v := l.Ready, l.Verdict; {
	case r != nil && *l == Line{Ready: r} && *r == Ready{}:
		return []byte(readyJSON), nil
	case v != nil && *l == Line{Verdict: v} && *v == Verdict{}:
		return []byte(yesJSON), nil
	}
	if kept := encoded.of(l); kept != nil && kept.Load() != nil {
		if body := kept.Load().encode(l); body != nil {
			return body, nil
		}
	}
	body, err := json.Marshal(l)
	if err == nil {
		encoded.remember(l, body)
	}
	return body, err
}

// unmarshal decodes body, which it takes over.
func unmarshal(body []byte) (*Line, error) {
	switch string(body) {
	case readyJSON:
		return &Line{Ready: new(Ready)}, nil
	case yesJSON:
		return &Line{Verdict: new(Verdict)}, nil
	}
	for _, p := range []*pattern{decoded.hello.Load(), decoded.offer.Load()} {
		if line := p.decode(body); line != nil {
			return line, nil
		}
	}
	line := new(Line)
	if err := json.Unmarshal(body, line); err != nil {
		return nil, err
	}
	decoded.remember(line, body)
	return line, nil
}
