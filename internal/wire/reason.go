package wire

import (
	"encoding/json"
	"strings"
	"unicode"
)

// MaxReason bounds a reason's text, so that it fits a line however it is escaped.
const MaxReason = 1 << 10

// A Reason says why RDMA is not used.
type Reason struct {
	Code string `json:"code"`
	Text string `json:"text"`

	// Passing is set if RDMA is worth trying again on this connection.
	Passing bool `json:"passing,omitempty"`
}

// Encode returns r as the body of a Switch record.
func (r *Reason) Encode() []byte {
	body, _ := json.Marshal(r) // Strings always encode.
	return body
}

// ParseReason decodes the body of a Switch record. It returns nil if there is
// none that makes sense, since a failover can do without.
func ParseReason(body []byte) *Reason {
	var r Reason
	if json.Unmarshal(body, &r) != nil || r.Code == "" {
		return nil
	}
	return &r
}

// Printable makes a peer's text safe for a log line.
func Printable(text []byte) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, string(text[:min(len(text), MaxReason)]))
}
