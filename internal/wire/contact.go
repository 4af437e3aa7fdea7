package wire

// A Contact tells the peer how to make a tether to this end of a connection.
type Contact struct {
	Secret    []byte     `json:"secret"` // It has TokenSize bytes, and lasts as long as the connection.
	Endpoints []Endpoint `json:"endpoints,omitempty"`
}
